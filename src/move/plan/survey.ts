import type { Collection } from '../../collections/collection';
import type { Element } from '../../collections/placement';
import type { CollectionName } from '../../layout/manifest';
import { isEvicting, type Load } from '../../pacing/room';
import type { CollectionType } from '../../protocol/collection-types';
import { type LuaCommand, typedScript, wordFor } from '../../protocol/lua';
import { sum } from '../../quantities';
import { BATCH_BYTES } from '../../redis/batches';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { START } from '../../redis/cursor-walk';
import { fanOutOver } from '../../redis/fan-out';
import { infoOfPrimaries, readConfig } from '../../redis/nodes';
import { joiningRuns } from '../../redis/shared-runs';
import { slotOf } from '../../redis/slots';
import { bucketScan } from './bucket-scan';
import { isLarge, type PackingLimits, type Shape, tableBytes } from './memory-model';

const SAMPLE_ELEMENTS = 2000;
const SAMPLE_BYTES = 8_000_000;
/** Together these keep a reply to about 20 KB. */
const OUTLINE_ELEMENTS = 128;
const HEAD_BYTES = 64;

/** A shape, and the largest read that a copy cannot avoid among the elements that were seen. */
export interface SurveyedShape extends Shape {
  readonly largest: Load;
}

/** A page of a scan without its bulk: the first bytes and the length of each item, and the bytes of its largest bucket. */
type Outline = [cursor: Bytes, heads: Bytes[], lengths: number[], largestBucket: number];

/** Outlines the page of one Redis key that starts at `cursor`. */
type OutlineReader = (cursor: Bytes) => Promise<Outline>;

const outlineCommands = new Map<CollectionType, LuaCommand>();

/** KEYS: the key.  ARGV: a Lua command that only reads, and what follows its key. */
const readOnly = typedScript('reads', 'return command(KEYS[1], 1)');

const DEFAULT_ENTRIES: Record<CollectionName, number> = { hash: 512, set: 128, zset: 128 };
const DEFAULT_VALUE_BYTES = 64;

const limitReads = joiningRuns<PackingLimits & { isAssumed: boolean }>();

/** Takes a cursor, and gives an Outline. There is one for each type, as scripts are cached by their command. */
function outlineCommand(type: CollectionType): LuaCommand {
  const command = outlineCommands.get(type) ?? {
    lua: `${bucketScan(type)}
local function own(key, from)
  local heads, lengths, largest = {}, {}, 0
  local cursor = eachBucket(key, from, ${OUTLINE_ELEMENTS}, ${BATCH_BYTES}, function(items, bytes)
    largest = math.max(largest, bytes)
    for _, item in ipairs(items) do
      heads[#heads + 1] = string.sub(item, 1, ${HEAD_BYTES})
      lengths[#lengths + 1] = #item
    end
  end)
  return { cursor, heads, lengths, largest }
end`,
  };
  outlineCommands.set(type, command);
  return command;
}

function readerOf(connection: Connection, type: CollectionType, name: Bytes): OutlineReader {
  const command = outlineCommand(type);
  return (cursor) =>
    connection.run(readOnly(type, command), slotOf(name), [name], [wordFor(command), cursor]);
}

async function* outlines(readers: readonly OutlineReader[]): AsyncGenerator<Outline> {
  for (const read of readers) {
    let cursor = START;
    do {
      const outline = await read(cursor);
      yield outline;
      cursor = outline[0];
    } while (cursor !== START);
  }
}

/**
 * A scan goes in hash order, so its first pages are a fair sample. A sampled item has its true length, and repeats its
 * first bytes. Where Redis evicts, one large value that the sample missed could stall the move, so all are measured.
 */
async function measure(
  connection: Connection,
  type: CollectionType,
  readers: readonly OutlineReader[],
): Promise<Pick<SurveyedShape, 'type' | 'sample' | 'large' | 'largest'>> {
  const measuresAll = await isEvicting(connection);
  const sample: Element[] = [];
  let sampleBytes = 0;
  const isSampleFull = (): boolean => sample.length >= SAMPLE_ELEMENTS || sampleBytes >= SAMPLE_BYTES;
  const large = { elements: 0, bytes: 0 };
  const largest = { elements: 1, bytes: 0 };
  const hasValues = type.scanWidth === 2;

  for await (const [, heads, lengths, largestBucket] of outlines(readers)) {
    const itemAt = (at: number): Bytes => heads[at]!.padEnd(Number(lengths[at]), heads[at]) as Bytes;
    largest.bytes = Math.max(largest.bytes, Number(largestBucket));
    for (let at = 0; at < heads.length; at += type.scanWidth) {
      const fieldBytes = Number(lengths[at]);
      const valueBytes = hasValues ? Number(lengths[at + 1]) : 0;
      if (isLarge(fieldBytes, valueBytes)) {
        large.elements++;
        large.bytes += tableBytes(type.name, fieldBytes, valueBytes);
      }
      // Large elements must not crowd the small ones out of a sample that is to stand for those alone.
      const isCountedApart = measuresAll && isLarge(fieldBytes, valueBytes);
      const isWanted = measuresAll && !isCountedApart ? sample.length < SAMPLE_ELEMENTS : !isSampleFull();
      if (!isWanted) continue;
      sample.push([itemAt(at), hasValues ? itemAt(at + 1) : NO_BYTES]);
      sampleBytes += fieldBytes + valueBytes;
    }
    if (!measuresAll && isSampleFull()) break;
  }
  return { type: type.name, sample, largest, large: measuresAll ? large : undefined };
}

/** Learns what a collection holds, with no large value in any reply. */
export async function surveyShape(collection: Collection): Promise<SurveyedShape> {
  const { connection, type, name } = collection;
  const elements = await collection.length();
  const measured = await collection.runWhole('read', (placement) => {
    // Shards at rest are read by a script that a replica will run too.
    const readerOfPart = (part: number): OutlineReader =>
      placement.shards
        ? readerOf(connection, type, placement.shards.address(part).data)
        : (cursor) => placement.query(part, outlineCommand(type), [cursor]);
    const readers = Array.from({ length: placement.parts }, (_, part) => readerOfPart(part));
    return measure(connection, type, readers);
  });
  return { ...measured, elements, keyBytes: name.length };
}

/** As `surveyShape`, for Redis keys that together hold one collection. */
export async function surveyKeys(
  connection: Connection,
  type: CollectionType,
  names: readonly Bytes[],
): Promise<SurveyedShape> {
  const lengths = await fanOutOver(names, (name) => connection.call<number>(type.length, name));
  const readers = names.map((name) => readerOf(connection, type, name));
  const measured = await measure(connection, type, readers);
  return { ...measured, elements: sum(lengths.map(Number)), keyBytes: names[0]!.length };
}

/** Falls back on the defaults of the server's version. Before 7.2, sets of text are never packed. */
export function packingLimits(
  connection: Connection,
  type: CollectionName,
): Promise<PackingLimits & { isAssumed: boolean }> {
  return limitReads(connection, type as Bytes, () => readLimits(connection, type));
}

async function readLimits(
  connection: Connection,
  type: CollectionName,
): Promise<PackingLimits & { isAssumed: boolean }> {
  const [entries, valueBytes, anySetting] = await Promise.all(
    [`${type}-max-listpack-entries`, `${type}-max-listpack-value`, 'hash-max-listpack-entries'].map(
      (setting) => readConfig(connection, 0, setting),
    ),
  );
  const isNeverPacked =
    type === 'set' &&
    entries === undefined &&
    (anySetting !== undefined ||
      /^7\.0\.|^$/.test((await infoOfPrimaries(connection, 'SERVER'))[0]?.info?.redis_version ?? ''));
  return {
    entries: isNeverPacked ? 0 : Number(entries ?? DEFAULT_ENTRIES[type]),
    valueBytes: Number(valueBytes ?? DEFAULT_VALUE_BYTES),
    isAssumed: anySetting === undefined,
  };
}
