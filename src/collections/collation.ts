import { KeyNames } from '../layout/names';
import { BATCH_ELEMENTS, inBatchesByCount } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { defineScript } from '../redis/script';
import { ascending, sortInSlices } from './in-slices';

// SORT with ALPHA orders texts by the server's locale. Only the server knows that order, and Lua's comparison follows it.

/**
 * Sorts texts in the server's locale.
 * KEYS: 1 any key, which is not used: some services run no script without one.
 * ARGV: 1… the texts.
 * Reply: the texts' positions in ARGV, counted from 1, listed in sorted order.
 */
const collate = defineScript(
  'reads',
  `local places = {}
for at = 1, #ARGV do places[at] = at end
table.sort(places, function(a, b) return ARGV[a] < ARGV[b] or (a < b and not (ARGV[b] < ARGV[a])) end)
return places`,
);

/** Two texts that show how the server sorts. By bytes 'B' comes first, and in any language's locale 'a' does. */
const PROBE = ['B', 'a'] as Bytes[];

type SortBatch = (texts: Bytes[]) => Promise<Bytes[]>;

/** Merges two sorted lists. Each step sorts the next few of both, and keeps those that nothing later can come before. */
async function merge(one: Bytes[], other: Bytes[], sortBatch: SortBatch): Promise<Bytes[]> {
  const merged: Bytes[] = [];
  const lists = [one, other].map((texts) => ({ texts, at: 0 }));
  while (lists.every(({ texts, at }) => at < texts.length)) {
    const windows = lists.map(({ texts, at }) => texts.slice(at, at + BATCH_ELEMENTS / 2));
    const ends = windows.map((window) => window.at(-1));
    for (const text of await sortBatch(windows.flat())) {
      merged.push(text);
      lists.find(({ texts, at }) => texts[at] === text)!.at++;
      if (ends.includes(text)) break;
    }
  }
  return merged.concat(...lists.map(({ texts, at }) => texts.slice(at)));
}

/**
 * Sorts distinct texts as the server that has `key` would. If that server sorts by bytes, the client does the work.
 * Otherwise the server does, in batches.
 */
export async function inServerOrder(connection: Connection, key: Bytes, texts: Bytes[]): Promise<Bytes[]> {
  const { slot, absent } = new KeyNames(key);
  const sortBatch: SortBatch = async (batch) => {
    const places = await connection.run<number[]>(collate, slot, [absent], batch);
    return places.map((place) => batch[Number(place) - 1]!);
  };
  const [first] = await sortBatch(PROBE);
  if (first === PROBE[0]) return sortInSlices(texts, ascending);

  const lists: Bytes[][] = [];
  for (const batch of inBatchesByCount(texts)) lists.push(await sortBatch(batch));
  while (lists.length > 1) lists.push(await merge(lists.shift()!, lists.shift()!, sortBatch));
  return lists[0] ?? [];
}
