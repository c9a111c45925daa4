import { sum } from '../../quantities';
import { BATCH_ELEMENTS } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { CursorWalk } from '../../redis/cursor-walk';
import { fanOutOver } from '../../redis/fan-out';
import { slotOf } from '../../redis/slots';
import { indexEntriesIn, type IndexEntry, type Subject } from './entries';
import { indexOf } from './key-index';
import { Looks } from './looks';
import { stopWaitingForReplicas } from './replica-wait';

// For tools, which work on a whole index and wait for the result. `name` is a key, or a start of keys, in that index.

export interface CollectOptions {
  /** Is called between batches. It may wait, or throw to stop. */
  readonly betweenBatches?: () => Promise<void>;
  /** Acts as if the time were this much later. It is for tests, which cannot wait a day. */
  readonly aheadMs?: number;
}

/** Looks at every entry that is due. */
export async function collectDue(
  connection: Connection,
  name: Bytes,
  options: CollectOptions = {},
): Promise<void> {
  const index = indexOf(connection);
  await index.readClock();
  const now = (): number => index.now + (options.aheadMs ?? 0);
  const mayGoOn = async (): Promise<boolean> => {
    await options.betweenBatches?.();
    return true;
  };
  const looks = new Looks(connection, now);
  await index.onLists(name, (lists) => looks.atDue(lists, mayGoOn));
  await looks.finish().finally(() => stopWaitingForReplicas(connection));
}

/** How many entries are waiting for a look. */
export async function countDue(connection: Connection, name: Bytes): Promise<number> {
  const index = indexOf(connection);
  await index.readClock();
  const countIn = (list: Bytes): Promise<number> =>
    connection.call('ZCOUNT', list, 0, index.now).then(Number);
  return sum(await index.onLists(name, (lists) => fanOutOver(lists, countIn)));
}

/** Every entry of the index. One may come twice. */
export function allEntries(connection: Connection, name: Bytes): Promise<IndexEntry[]> {
  return indexOf(connection).onLists(name, async (lists) => {
    const walk = new CursorWalk(connection, lists.length, 2, (at, cursor, count, delivery) =>
      connection.send(slotOf(lists[at]!), 'ZSCAN', [lists[at]!, cursor, 'COUNT', count], delivery),
    );
    const entries: IndexEntry[] = [];
    while (!walk.isDone) {
      for (const { shard, items } of await walk.next(BATCH_ELEMENTS)) {
        entries.push(...indexEntriesIn(lists[shard]!, items));
      }
    }
    return entries;
  });
}

/** Makes a key's entry due now if it is missing, or if the key has a `deadline` that the entry would miss. */
export async function listIfUnknown(
  connection: Connection,
  subject: Subject,
  deadline: number | null,
): Promise<void> {
  const index = indexOf(connection);
  const entry = await index.find(subject);
  const knowsDeadline = entry?.reason === 'deadline' && entry.at <= deadline!;
  if (entry && (deadline === null || knowsDeadline)) return;
  await index.put(subject, { at: 0, reason: 'routine' }, true);
}
