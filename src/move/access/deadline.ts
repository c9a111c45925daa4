import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError } from '../../errors';
import { amend, destination } from '../../layout/manifest';
import type { Layout } from '../../layout/stored-key';
import { fanOut } from '../../redis/fan-out';
import { serverTime } from '../../redis/nodes';
import { deadlineArgs, Move } from '../protocol/move';
import { setDeadline } from '../protocol/resting-scripts';
import type { Collection } from './collection';
import type { Placement, Shards } from './placement';
import { lengthIn } from './whole';

const NO_KEY = -2;
const NO_DEADLINE = -1;
const POLL_MS = 50;
const FIRST_LOOK_SHARDS = 8;

function isPlain(placement: Placement): placement is Shards {
  return !(placement instanceof Move) && placement.home === null;
}

async function isEmpty(placement: Placement): Promise<boolean> {
  if (!(placement instanceof Move) && placement.count > FIRST_LOOK_SHARDS) {
    const lengths = await fanOut(FIRST_LOOK_SHARDS, (shard) =>
      placement.send<number>(shard, placement.type.length),
    );
    if (lengths.some((length) => length > 0)) return false;
  }
  return (await lengthIn(placement)) === 0;
}

/** An emptied sharded collection keeps its deadline, so it counts as existing until that has passed. */
async function timeLeft(placement: Placement, { manifest }: Layout, now: number): Promise<number> {
  if (manifest.deadline !== null && now < manifest.deadline) return manifest.deadline - now;
  return (await isEmpty(placement)) ? NO_KEY : NO_DEADLINE;
}

function clockOf({ key }: Layout): Promise<number> {
  return serverTime(key.connection, key.names.slot);
}

/** Runs `onPlain` on a plain key. Otherwise runs `onSharded` with a manifest that is not from the cache. */
async function byLayout<Result>(
  collection: Collection,
  effect: 'read' | 'shrink',
  onPlain: (shards: Shards) => Promise<Result>,
  onSharded: (placement: Placement, layout: Layout) => Promise<Result | undefined>,
): Promise<Result> {
  let result = await collection.run(effect, async (placement) =>
    isPlain(placement) ? onPlain(placement) : undefined,
  );
  while (result === undefined) {
    const attempt = (placement: Placement, layout: Layout): Promise<Result | undefined> =>
      isPlain(placement) ? onPlain(placement) : onSharded(placement, layout);
    result = await collection.runWhole(effect, attempt, { fresh: true });
  }
  return result;
}

/** As PTTL. */
export function timeToLive(collection: Collection): Promise<number> {
  return byLayout(
    collection,
    'read',
    (shards) => shards.sendTypeChecked(0, 'PTTL').then(Number),
    async (placement, layout) => timeLeft(placement, layout, await clockOf(layout)),
  );
}

/** As PEXPIRE, or PERSIST if `ttlMs` is null. During a move it waits up to `waitMs` for the end. */
export function changeDeadline(
  collection: Collection,
  ttlMs: number | null,
  waitMs: number,
): Promise<number> {
  const giveUpAt = performance.now() + waitMs;

  const onPlain = async (shards: Shards): Promise<number> => {
    if (ttlMs === null) return Number(await shards.sendTypeChecked(0, 'PERSIST'));
    // PEXPIRE would free a big key on the server's main thread.
    return Number(
      await (ttlMs > 0 ? shards.sendTypeChecked(0, 'PEXPIRE', [ttlMs]) : shards.sendTypeChecked(0, 'UNLINK')),
    );
  };

  const onSharded = async (placement: Placement, layout: Layout): Promise<number | undefined> => {
    const { key, manifest } = layout;
    const home = destination(manifest)!;
    if (!home.expiring && !home.plain) {
      if (ttlMs === null) return 0;
      const remedy = key.command('split', `--shards ${home.shards} --expiring`);
      throw new KeyshardError(
        'NOT_EXPIRING',
        `${key.label} is sharded without support for a TTL. ${manifest.phase === 'rest' ? 'Run' : 'Abort or finish its move, then run'} ${remedy}.`,
      );
    }
    if (manifest.phase !== 'rest') {
      if (performance.now() < giveUpAt) return sleep(POLL_MS, undefined);
      throw new KeyshardError(
        'MOVE_IN_PROGRESS',
        `The TTL of ${key.label} cannot change until its move ends. See ${key.command('status')}, or raise moveWaitMs.`,
      );
    }
    const now = await clockOf(layout);
    const before = await timeLeft(placement, layout, now);
    if (before === NO_KEY || (ttlMs === null && manifest.deadlineNumber === 0)) return 0;

    // Also when the manifest has no deadline left: an earlier call may have been killed halfway.
    const next = amend(manifest, {
      deadline: ttlMs === null ? null : Math.max(0, now + ttlMs),
      deadlineNumber: manifest.deadlineNumber + 1,
    });
    if (!(await key.swap(layout, next))) return undefined;
    await fanOut(home.shards, (shard) => {
      const { slot, data, gate } = key.names.shardKeys(home, shard);
      return key.connection.run(setDeadline, slot, [data, gate], deadlineArgs(next));
    });
    return ttlMs === null && before === NO_DEADLINE ? 0 : 1;
  };

  return byLayout(collection, 'shrink', onPlain, onSharded);
}
