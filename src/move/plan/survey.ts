import type { Collection } from '../../collections/collection';
import { Draining } from '../../collections/draining';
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
/** How many elements an outline has, and how many bytes of each item. Together these keep a reply to about 20 KB. */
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

/**
 * Runs a Lua command that only reads, on one Redis key.
 * KEYS: 1 the key.  ARGV: 1 the word that stands for the command, 2 onwards its arguments.  Reply: the command's.
 */
const readOnly = typedScript('reads', 'return command(KEYS[1], 1)');

const DEFAULT_ENTRIES: Record<CollectionName, number> = { hash: 512, set: 128, zset: 128 };
const DEFAULT_VALUE_BYTES = 64;

interface ServerPackingLimits extends PackingLimits {
  /** CONFIG is blocked, so these are the defaults. */
  readonly isAssumed: boolean;
}

/** Keys that are planned at the same time share one reading of the settings. */
const limitReads = joiningRuns<ServerPackingLimits>();

/**
 * A Lua command that outlines a page. Arguments: 1 the cursor.  Reply: an Outline.
 * Each type's is made only once, because scripts are cached by the identity of their command.
 */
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
      [cursor] = outline;
    } while (cursor !== START);
  }
}

/**
 * Samples a collection from the first pages of a scan, which are a fair sample since a scan goes in hash order. Only
 * the first bytes of an item are read, and they are repeated to its true length.
 *
 * On a server that evicts, one large value that the sample missed could stall the move, so every element is measured.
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
  const wantsInSample = (element: { isLarge: boolean }): boolean => {
    // Where large elements are counted apart, their bytes must not crowd the small ones out of the sample.
    if (measuresAll && !element.isLarge) return sample.length < SAMPLE_ELEMENTS;
    return !isSampleFull();
  };
  const large = { elements: 0, bytes: 0 };
  const largest = { elements: 1, bytes: 0 };
  const hasValues = type.scanWidth === 2;

  for await (const [, heads, lengths, largestBucket] of outlines(readers)) {
    const itemAt = (at: number): Bytes => heads[at]!.padEnd(Number(lengths[at]), heads[at]) as Bytes;
    largest.bytes = Math.max(largest.bytes, Number(largestBucket));
    for (let at = 0; at < heads.length; at += type.scanWidth) {
      const fieldBytes = Number(lengths[at]);
      const valueBytes = hasValues ? Number(lengths[at + 1]) : 0;
      const element = { isLarge: isLarge(fieldBytes, valueBytes) };
      if (element.isLarge) {
        large.elements++;
        large.bytes += tableBytes(type.name, fieldBytes, valueBytes);
      }
      if (!wantsInSample(element)) continue;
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
    const readerOfPart = (part: number): OutlineReader => {
      // Shards at rest are read directly, by a read-only script, which a replica will run too.
      if (placement.shards) return readerOf(connection, type, placement.shards.address(part).data);
      return (cursor) => placement.query(part, outlineCommand(type), [cursor]);
    };
    const readers =
      placement instanceof Draining
        ? placement.shardNames.map((shard) => readerOf(connection, type, shard))
        : Array.from({ length: placement.parts }, (_, part) => readerOfPart(part));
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

/** The server's limits for packing a collection. Where CONFIG is blocked, they are the defaults of its version. */
export function packingLimits(connection: Connection, type: CollectionName): Promise<ServerPackingLimits> {
  return limitReads(connection, type as Bytes, () => readLimits(connection, type));
}

/** Before Redis 7.2, sets of text are never packed. A server that hides its version is taken to be that old. */
async function versionPacksSets(connection: Connection): Promise<boolean> {
  const [node] = await infoOfPrimaries(connection, 'SERVER');
  const version = node?.info?.redis_version ?? '';
  return version !== '' && !version.startsWith('7.0.');
}

async function readLimits(connection: Connection, type: CollectionName): Promise<ServerPackingLimits> {
  const read = (setting: string): Promise<string | undefined> => readConfig(connection, 0, setting);
  const [entries, valueBytes, settingOfEveryVersion] = await Promise.all([
    read(`${type}-max-listpack-entries`),
    read(`${type}-max-listpack-value`),
    read('hash-max-listpack-entries'),
  ]);
  const isConfigBlocked = settingOfEveryVersion === undefined;
  const lacksSetSetting = type === 'set' && entries === undefined;
  const isNeverPacked = lacksSetSetting && !(isConfigBlocked && (await versionPacksSets(connection)));
  return {
    entries: isNeverPacked ? 0 : Number(entries ?? DEFAULT_ENTRIES[type]),
    valueBytes: Number(valueBytes ?? DEFAULT_VALUE_BYTES),
    isAssumed: isConfigBlocked,
  };
}
