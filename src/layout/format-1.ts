import { type Generation, generationsInUse, type Manifest } from './manifest';
import type { ShardSet } from './names';

/** The deadline was in the manifest and on each shard, and only an expiring generation could have one. */
interface Format1 {
  readonly deadline: number | null;
  readonly deadlineNumber: number;
  /** Generations of which only fences remain, with no TTL. */
  readonly cleaned: readonly ShardSet[];
  readonly retired: readonly Generation[];
}

/** Reads a manifest of 0.1.0. One that could have a deadline comes with a horizon that is yet to be applied. */
export function fromFormat1(parsed: object): Manifest {
  const { deadline, deadlineNumber, cleaned, retired, ...rest } = parsed as Format1;
  const old = rest as Manifest;
  const mayExpire =
    deadline !== null ||
    generationsInUse(old).some((generation) => 'expiring' in generation && generation.expiring);
  return {
    ...old,
    stamp: '',
    horizon: { at: null, number: deadlineNumber, isApplied: !mayExpire, safeUntil: null, deadline },
    retired: [...retired, ...cleaned.map((generation) => ({ ...generation, plain: false }))],
    dropped: [],
    unconfirmed: [],
    cleaned: [],
    ended: [],
    lastShards: null,
    remains: null,
  };
}
