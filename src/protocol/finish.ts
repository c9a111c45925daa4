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

// The last steps of a move. The runner takes them, and so does a client that cannot go on until the move has ended.

/** Is told how far the work has come. */
interface StageMeter {
  begin(stage: Stage, total: number): void;
  add(count: number): void;
}

/** The counts at the end of a move: how many elements the sources hold, and what each target shard has. */
export interface Sums {
  readonly expected: number;
  readonly tallies: readonly Tally[];
}

/** Carries some fields, which share a route, from a revert's source to its target. */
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
    if (round === MAX_ROUNDS) throw sumsDisagree(move, settled, expected);
  }
}

function sumsDisagree({ key, isReverting }: Move, settled: number, expected: number): KeyshardError {
  const remedy = isReverting ? 'Keep all keys, and see docs/what-if.md.' : `Run ${key.command('abort')}.`;
  return new KeyshardError(
    'MOVE_STOPPED',
    `The move of ${key.label} stopped: ${formatCount(settled)} elements arrived where ${formatCount(expected)} were due, ` +
      `so something else is changing its shards. ${remedy}`,
  );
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
  const touchedIn = (shard: number): Promise<number> => move.querySealed(shard, 'SCARD').then(Number);
  const touchedTotal = async (): Promise<number> => sum(await fanOut(shards, touchedIn, STEPS_IN_FLIGHT));
  const carryBack = async (): Promise<void> => {
    const walk = new CursorWalk(move.key.connection, shards, 1, (shard, cursor, count, delivery) =>
      move.querySealed<ScanReply>(shard, 'SSCAN', [cursor, 'COUNT', count], delivery),
    );
    while (!walk.isDone) {
      const pages = await walk.next(REVERT_PAGE);
      const fields = pages.flatMap((page) => page.items);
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

/** Closes every shard of a verified move, and puts the key at rest. */
export async function finishClosing(
  layout: Layout,
  manifest: Manifest & Closing,
  barrier: Barrier,
  meter?: StageMeter,
): Promise<void> {
  const { home, outgoing } = manifest;
  meter?.begin('close', home.shards);
  const close = async (shard: number): Promise<void> => {
    await closeShard(layout.key, home, shard);
    meter?.add(1);
  };
  await barrier.after(() => fanOut(home.shards, close, STEPS_IN_FLIGHT));
  await comeToRest(layout, home, outgoing);
}

/** Whether any target shard is closed. That happens only after the sums agreed, so one such shard proves that they did. */
export async function hasClosedShard(layout: Layout, target: Generation): Promise<boolean> {
  const { key } = layout;
  const stateOf = (shard: number): Promise<Bytes | null> =>
    key.connection.call('HGET', key.names.shardKeys(target, shard).gate, 'state' as Bytes);
  const states = await fanOut(target.shards, stateOf);
  return states.includes('live' as Bytes);
}

/**
 * Repeats a swap of the manifest that a failover has lost. Call it when shards refuse a manifest that has not changed,
 * which shows that they have seen such a swap. Resolves to false if no lost swap could explain the refusal.
 */
export async function repeatLostSwap(layout: Layout, move: Move): Promise<boolean> {
  const { manifest } = move;
  if (await hasClosedShard(layout, move.target)) {
    await commit(layout, manifest);
    return true;
  }
  if (manifest.phase !== 'copying') return false;
  await beginRevert(layout, manifest);
  return true;
}
