// Two sources of hot keys that are found by scanning: Redis's LFU counters, and the reads that HotCache reports.

import { READS_SUFFIX, ROUTES_SUFFIX } from '../cache/cache-keys';
import { KeyNames, parseCompanion } from '../layout/names';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import { defineScript } from '../redis/script';
import { slotOf } from '../redis/slots';
import { Top } from './bounded';
import { walkNodes, type WalkOptions } from './walk';

export type KeyCount = [name: Bytes, count: number];

/** LFU counters up to this are ignored. A new key's counter starts at 5, and just a few accesses take it this far. */
const LFU_NOISE = 7;

/**
 * Reads the most read ids of a HotCache.
 * KEYS: 1 the sorted set of the cache's reads in the last second.
 * ARGV: 1 how many ids.
 * Reply: a flat list of ids and their counts, highest first.
 */
const topReads = defineScript(
  'reads',
  `return redis.call('ZRANGE', KEYS[1], 0, ARGV[1] - 1, 'REV', 'WITHSCORES')`,
);

/** The `top` highest counters among one node's keys. Undefined where it keeps none, or OBJECT is blocked. */
export async function lfuCounters(
  connection: Connection,
  pages: AsyncIterable<Bytes[]>,
  top: number,
): Promise<KeyCount[] | undefined> {
  const highest = new Top<KeyCount>(top, ([, counter]) => counter);
  for await (const names of pages) {
    const requests = names.map((name) => connection.send(slotOf(name), 'OBJECT', ['FREQ', name]));
    const counters = await unlessBlocked(Promise.all(requests));
    if (!counters) return undefined;
    for (const [at, name] of names.entries()) {
      const counter = Number(counters[at]);
      if (counter > LFU_NOISE) highest.add([name, counter]);
    }
  }
  return highest.sorted();
}

async function readsOfCache(connection: Connection, cache: KeyNames, top: number): Promise<KeyCount[]> {
  const idsAndCounts = await connection.run<Bytes[]>(
    topReads,
    cache.slot,
    [cache.companion(READS_SUFFIX)],
    [top],
  );
  const reads: KeyCount[] = [];
  for (let at = 0; at < idsAndCounts.length; at += 2) {
    reads.push([(cache.key + idsAndCounts[at]!) as Bytes, Number(idsAndCounts[at + 1])]);
  }
  return reads;
}

/** The `top` most read ids of each HotCache, with their reads in the last second. */
export async function cacheReads(
  connection: Connection,
  options: WalkOptions,
  top: number,
): Promise<KeyCount[]> {
  const reads: KeyCount[] = [];
  // The counts are replaced each second, so a scan could miss them. Caches are found by their route tables, which stay.
  await walkNodes(connection, options, { match: `*:ks*:${ROUTES_SUFFIX}` as Bytes }, async (pages) => {
    for await (const names of pages) {
      for (const table of names.map(parseCompanion)) {
        if (table) reads.push(...(await readsOfCache(connection, new KeyNames(table.key), top)));
      }
    }
  });
  return reads;
}
