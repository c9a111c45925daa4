import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { defineScript } from '../redis/script';
import { slotOf } from '../redis/slots';
import { Renewal } from './renewal';

const LOCK_MS = 1000;
const POLL_MS = 10;

/**
 * Takes, renews or releases a lock.
 * KEYS: 1 the lock.  ARGV: 1 the owner's id, 2 for how many milliseconds; 0 releases it.
 * Reply: 0 if the lock has another owner, otherwise 1.
 */
const claim = defineScript(
  'frees',
  `local lock, caller, ms = KEYS[1], ARGV[1], ARGV[2]
local owner = redis.call('GET', lock)
if owner and owner ~= caller then return 0 end
if ms == '0' then redis.call('DEL', lock) else redis.call('SET', lock, caller, 'PX', ms) end
return 1`,
);

/** Waits for the lock, and runs `work` under it. A process that dies loses the lock within a second. */
export async function withLock<Result>(
  connection: Connection,
  lock: Bytes,
  work: () => Promise<Result>,
): Promise<Result> {
  for (;;) {
    const outcome = await unlessLocked(connection, lock, async () => ({ result: await work() }));
    if (outcome) return outcome.result;
  }
}

/** Runs `work` under the lock. If another process has the lock, it waits a moment instead, and resolves to undefined. */
export async function unlessLocked<Result>(
  connection: Connection,
  lock: Bytes,
  work: () => Promise<Result>,
): Promise<Result | undefined> {
  const owner = randomBytes(8).toString('hex') as Bytes;
  const claimFor = (ms: number): Promise<number> => connection.run(claim, slotOf(lock), [lock], [owner, ms]);
  const isOurs = Number(await claimFor(LOCK_MS)) !== 0;
  if (!isOurs) {
    await sleep(POLL_MS * (1 + Math.random()));
    return undefined;
  }
  const renewal = new Renewal(LOCK_MS / 4, () => claimFor(LOCK_MS));
  try {
    return await work();
  } finally {
    renewal.stop();
    await claimFor(0).catch(() => undefined);
  }
}
