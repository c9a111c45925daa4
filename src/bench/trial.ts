import { Collection } from '../collections/collection';
import { addElements } from '../collections/fields';
import type { Element } from '../collections/placement';
import type { RestingPlacement } from '../collections/placement';
import type { Caller } from '../commands/command';
import { execute } from '../execute/execute';
import type { StoredKey } from '../layout/stored-key';
import type { Checkpoint, Pacer } from '../pacing/pacer';
import { HASH } from '../protocol/collection-types';
import { sum } from '../quantities';
import type { Bytes } from '../redis/bytes';
import { unlessBlocked } from '../redis/failures';
import { fanOut, fanOutOver } from '../redis/fan-out';
import { owns, primaries } from '../redis/nodes';
import { measureSpeed, median, type Speed, timeOf } from './load';
import type { Workload } from './workload';

export const IN_FLIGHT = 64;
/** Reading or deleting more than this in one command is the very stall that keyshard is there to prevent. */
const STALL_ELEMENTS = 100_000;
const STALL_BYTES = 20_000_000;
/** The key is filled in batches, each of which ends at one of these bounds. */
const BATCH_BYTES = 4_000_000;
const BATCH_ELEMENTS = 50_000;
const SHARDS_SAMPLED = 128;
/** Each speed is measured after a warm-up that lasts this share of the measurement. */
const WARM_UP_SHARE = 1 / 5;

export interface Trial {
  /** 1 is the plain key. */
  shards: number;
  reads: Speed;
  writes: Speed;
  /** Null where MEMORY is blocked. */
  memoryBytes: number | null;
  forecastBytes: number;
  /** Null where OBJECT is blocked. */
  encoding: string | null;
  fullestShard: number;
  /** HGETALL and DEL of the fullest shard. Null if they would have stalled the server. */
  readShardMs: number | null;
  deleteShardMs: number | null;
  hlenMs: number;
  /** Each primary's share of the fields. */
  nodes: { address: string; share: number }[];
}

export interface Conditions {
  readonly workload: Workload;
  readonly durationMs: number;
  readonly allowStalls: boolean;
  readonly pacer: Pacer;
  readonly checkpoint: Checkpoint;
  readonly signal?: AbortSignal;
}

function* batchesOf(workload: Workload): Generator<Element[]> {
  let batch: Element[] = [];
  let bytes = 0;
  for (let index = 0; index < workload.size; index++) {
    const value = workload.valueAt(index);
    batch.push([workload.fieldAt(index), value]);
    bytes += value.length;
    if (bytes < BATCH_BYTES && batch.length < BATCH_ELEMENTS) continue;
    yield batch;
    batch = [];
    bytes = 0;
  }
  if (batch.length > 0) yield batch;
}

async function fill(collection: Collection, { workload, pacer, checkpoint }: Conditions): Promise<void> {
  for (const elements of batchesOf(workload)) {
    await pacer.untilDue(0, checkpoint);
    await addElements(collection, elements);
  }
}

/** How fast `call` runs on random fields of the workload. */
async function speedOf(
  call: (field: Bytes, value: Bytes) => Promise<unknown>,
  { workload, durationMs, signal, checkpoint }: Conditions,
): Promise<Speed> {
  const atRandom = (): Promise<unknown> => {
    const index = Math.floor(Math.random() * workload.size);
    return call(workload.fieldAt(index), workload.valueAt(index));
  };
  await measureSpeed(atRandom, IN_FLIGHT, durationMs * WARM_UP_SHARE, signal);
  return measureSpeed(atRandom, IN_FLIGHT, durationMs, signal).finally(() => checkpoint(null));
}

/** The memory and the encodings of the shards, from an evenly spaced sample of those that are not empty. */
async function inspectShards(
  shards: RestingPlacement,
  lengths: number[],
): Promise<Pick<Trial, 'memoryBytes' | 'encoding'>> {
  const { connection } = shards;
  const filled = [...lengths.keys()].filter((shard) => lengths[shard]! > 0);
  const stride = Math.ceil(filled.length / SHARDS_SAMPLED);
  const sampled = filled.filter((_, at) => at % stride === 0).map((shard) => shards.address(shard));
  const bytes = await unlessBlocked(
    fanOutOver(
      sampled,
      ({ slot, data }) => connection.send(slot, 'MEMORY', ['USAGE', data, 'SAMPLES', 2000]),
      4,
    ),
  );
  const encodings = await unlessBlocked(
    fanOutOver(sampled, ({ slot, data }) => connection.send<Bytes>(slot, 'OBJECT', ['ENCODING', data])),
  );
  return {
    memoryBytes: bytes ? Math.round((sum(bytes.map(Number)) * filled.length) / sampled.length) : null,
    encoding: encodings ? [...new Set(encodings)].sort().join('+') : null,
  };
}

/** Fills `key` in `count` shards, and measures it. The caller removes it. */
export async function runTrial(
  key: StoredKey,
  count: number,
  forecastBytes: number,
  conditions: Conditions,
): Promise<Trial> {
  const { workload } = conditions;
  // The key is marked as a cache, so that a server which evicts keys is not refused. Losing scratch data does no harm.
  const creation = count > 1 ? { shards: count, cache: true, assumeNoEviction: true } : undefined;
  const collection = new Collection(key.connection, key.name, HASH, creation);
  await fill(collection, conditions);

  const caller: Caller = {
    connection: key.connection,
    limit: () => undefined,
    moveWaitMs: 0,
    creationFor: () => undefined,
  };
  const reads = await speedOf((field) => execute(caller, 'HGET', [key.name, field]), conditions);
  const writes = await speedOf(
    (field, value) => execute(caller, 'HSET', [key.name, field, value]),
    conditions,
  );
  const hlenTimes = await fanOut(3, () => timeOf(() => collection.length()), 1);

  const shards = await collection.run('read', (placement) => Promise.resolve(placement.shards!));
  const lengths = await shards.lengths();
  const fullestShard = lengths.reduce((a, b) => Math.max(a, b));
  const nodes = (await primaries(key.connection)).map((node) => ({
    address: node.address,
    share: sum(lengths.filter((_, shard) => owns(node, shards.address(shard).slot))) / workload.size,
  }));
  const stored = await inspectShards(shards, lengths);
  const wouldStall = fullestShard > STALL_ELEMENTS || forecastBytes / count > STALL_BYTES;
  const timeOnFullest = async (command: 'HGETALL' | 'DEL'): Promise<number | null> => {
    if (wouldStall && !conditions.allowStalls) return null;
    return timeOf(() => shards.send(lengths.indexOf(fullestShard), command));
  };
  return {
    shards: count,
    reads,
    writes,
    ...stored,
    forecastBytes,
    fullestShard,
    readShardMs: await timeOnFullest('HGETALL'),
    deleteShardMs: await timeOnFullest('DEL'),
    hlenMs: median(hlenTimes),
    nodes,
  };
}
