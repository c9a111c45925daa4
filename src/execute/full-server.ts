import { collectorOf } from '../protocol/collector/collector';
import type { Connection } from '../redis/connection';
import { countRetry } from '../redis/counters';
import type { TurnControl } from './scheduler/task';

/**
 * For an attempt that failed and applied nothing. If the server was full of what evicted keys have left, this frees
 * that, and resolves to whether to repeat the call. One that a later call has followed cannot be.
 */
export async function mayRepeatWithRoom(
  connection: Connection,
  turn: TurnControl,
  error: unknown,
  attempt: number,
): Promise<boolean> {
  turn.lead(undefined);
  const hasRoomNow = await collectorOf(connection).makeRoomAfter(error, attempt);
  const mayRepeat = hasRoomNow && !turn.isFollowed;
  if (mayRepeat) countRetry('memory');
  return mayRepeat;
}
