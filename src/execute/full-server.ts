import { collectorOf } from '../protocol/collector/collector';
import type { Connection } from '../redis/connection';
import { countRetry } from '../redis/counters';
import type { TurnControl } from './scheduler/task';

/**
 * Resolves to whether to repeat a call whose attempt failed with `error` and applied nothing. If the server was out
 * of memory, this first frees what evicted keys have left behind. A call is not repeated once a later call has
 * started, since the two would change places.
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
