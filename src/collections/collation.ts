import { KeyNames } from '../layout/names';
import { BATCH_ELEMENTS, inBatchesByCount } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { defineScript } from '../redis/script';
import { ascending, sortInSlices } from './in-slices';

// SORT with ALPHA orders texts by the server's locale. Only the server knows that order, and Lua's comparison follows it.

/**
 * KEYS: 1 any key, which is not used: some services run no script without one.
 * ARGV: texts.  Reply: the place of each among them, counted from 1, in the server's order.
 */
const collate = defineScript(
  'reads',
  `local places = {}
for at = 1, #ARGV do places[at] = at end
table.sort(places, function(a, b) return ARGV[a] < ARGV[b] or (a < b and not (ARGV[b] < ARGV[a])) end)
return places`,
);

/** In bytes a capital comes first, and in any language's locale the earlier letter does. */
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

/** Puts distinct texts in the order of the server that has `key`. It is asked in batches, and only if that is not the order of bytes. */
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
