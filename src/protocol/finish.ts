import { KeyshardError } from '../errors';
import type { Closing, Generation, Manifest } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { formatCount, sum } from '../quantities';
import type { Bytes } from '../redis/bytes';
import { CursorWalk, type ScanReply } from '../redis/cursor-walk';
import { fanOut, fanOutOver } from '../redis/fan-out';
import type { Barrier } from './barrier';
import type { Move } from './move';
import type { Tally } from './move-shards';
import type { Stage } from './progress-record';
import { routedBatches } from './routes';
import { beginRevert, closeShard, comeToRest, commit, STEPS_IN_FLIGHT } from './transitions';

interface StageMeter {
  begin(stage: Stage, total: number): void;
  add(count: number): void;
}

/** The counts at the end of a move: how many elements the sources hold, and what each target shard has. */
export interface Sums {
  readonly expected: number;
  readonly tallies: readonly Tally[];
}

/** Carries back some fields that share a route. */
export type Carry = (fields: Bytes[]) => Promise<void>;

const MAX_ROUNDS = 5;
const REVERT_PAGE = 200;

/**
 * Repeats `carryOver` until the target shards have counted exactly as many elements as the sources hold.
 * The end of a scan proves nothing: a failover may have lost what it carried over.
 */
export async function untilSumsAgree(
  move: Move,
  barrier: Barrier,
  carryOver: (round: number) => Promise<void>,
  sourceTotal: () => Promise<number>,
): Promise<Sums> {
  for (let round = 1; ; round++) {
    await carryOver(round);
    const { expected, tallies } = await barrier.after(async () => ({
      expected: await sourceTotal(),
      tallies: await move.tallies(STEPS_IN_FLIGHT),
    }));
    const settled = sum(tallies.map((tally) => tally.settled));
    // After an eviction the sums never agree, so a cache's move ends regardless. Its runner reports the loss.
    if (settled === expected || move.manifest.cache) return { expected, tallies };
    if (round === MAX_ROUNDS) {
      const remedy =
        move.manifest.phase === 'copying'
          ? `Run ${move.key.command('abort')}.`
          : 'Keep all keys, and see docs/what-if.md.';
      throw new KeyshardError(
        'MOVE_STOPPED',
        `The move of ${move.key.label} stopped: ${formatCount(settled)} elements arrived where ${formatCount(expected)} were due, ` +
          `so something else is changing its shards. ${remedy}`,
      );
    }
  }
}

/** Carries the fields written during the aborted move back, and commits. */
export async function finishRevert(
  layout: Layout,
  move: Move,
  barrier: Barrier,
  meter?: StageMeter,
  carry: Carry = async (batch) => move.settle(await move.answer(batch)),
): Promise<Sums> {
  const { shards } = move.source;
  const touchedTotal = async (): Promise<number> =>
    sum(
      (await fanOut(shards, (shard) => move.querySealed<number>(shard, 'SCARD'), STEPS_IN_FLIGHT)).map(
        Number,
      ),
    );
  const carryBack = async (): Promise<void> => {
    const walk = new CursorWalk(move.key.connection, shards, 1, (shard, cursor, count, delivery) =>
      move.querySealed<ScanReply>(shard, 'SSCAN', [cursor, 'COUNT', count], delivery),
    );
    while (!walk.isDone) {
      const fields = (await walk.next(REVERT_PAGE)).flatMap((page) => page.items);
      await fanOutOver(routedBatches(move, fields), carry, STEPS_IN_FLIGHT);
      meter?.add(fields.length);
    }
  };
  const total = await barrier.after(touchedTotal);
  meter?.begin('revert', total);
  const sums = await untilSumsAgree(move, barrier, carryBack, touchedTotal);
  await commit(layout, move.manifest);
  return sums;
}

export async function finishClosing(
  layout: Layout,
  manifest: Manifest & Closing,
  barrier: Barrier,
  meter?: StageMeter,
): Promise<void> {
  const { home, outgoing } = manifest;
  meter?.begin('close', home.shards);
  const close = (shard: number): Promise<void> =>
    closeShard(layout.key, home, shard).then(() => meter?.add(1));
  await barrier.after(() => fanOut(home.shards, close, STEPS_IN_FLIGHT));
  await comeToRest(layout, home, outgoing);
}

/** A target shard is closed only after the sums agreed, so one such shard proves that they did. */
export async function hasClosedShard(layout: Layout, target: Generation): Promise<boolean> {
  const { key } = layout;
  const stateOf = (shard: number): Promise<Bytes | null> =>
    key.connection.call('HGET', key.names.shardKeys(target, shard).gate, 'state' as Bytes);
  return (await fanOut(target.shards, stateOf)).includes('live' as Bytes);
}

/**
 * For when shards refuse a manifest that has not changed: a failover lost a swap that they have seen.
 * Repeats that swap, and answers false if there is none that could explain it.
 */
export async function repeatLostSwap(layout: Layout, move: Move): Promise<boolean> {
  const { manifest } = move;
  if (await hasClosedShard(layout, move.target)) await commit(layout, manifest);
  else if (manifest.phase === 'copying') await beginRevert(layout, manifest);
  else return false;
  return true;
}
