import { KeyshardError } from '../errors';
import type { StoredKey } from '../layout/stored-key';
import { setPaused } from '../protocol/progress-record';
import type { RedisClient } from '../redis/client';
import { onKey } from './on-key';

async function changePause(key: StoredKey, action: 'pause' | 'resume'): Promise<{ runner: string | null }> {
  const { manifest } = await key.load();
  const paused = action === 'pause';
  const record = manifest.phase === 'copying' ? await setPaused(key, manifest.target.id, paused) : undefined;
  if (record) return { runner: record.runner };
  throw new KeyshardError(
    'NO_MOVE',
    `${key.label} is not being copied, so there is nothing to ${action}. See ${key.command('status')}.`,
  );
}

/** Pauses a move's runner, wherever it runs. The key keeps working, and the pause outlasts the runner. */
export function pauseMove(client: RedisClient, key: string | Buffer): Promise<{ runner: string | null }> {
  return onKey(client, key, (stored) => changePause(stored, 'pause'));
}

/** Lifts a pause. If `runner` is null none is alive, and `splitKey` has to be called again. */
export function resumeMove(client: RedisClient, key: string | Buffer): Promise<{ runner: string | null }> {
  return onKey(client, key, (stored) => changePause(stored, 'resume'));
}
