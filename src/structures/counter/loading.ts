import { LRUCache } from 'lru-cache';
import type { KeyNames } from '../../layout/names';
import { hashField } from '../../layout/routing';
import type { Bytes } from '../../redis/bytes';
import { perDatabase } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { isReplyError } from '../../redis/failures';
import { joiningRuns } from '../../redis/shared-runs';
import { unlessSlowOrFailing } from './absence';
import { notACounter, strayMarker } from './failures';
import {
  convertOldCounter,
  createCounter,
  type CreationOptions,
  freeBuckets,
  isKeptForOldClients,
  meetOldCounter,
  removeKey,
} from './life';
import { EvictedCounter, PlainCounter } from './plain-counter';
import { freshState, SpreadCounter } from './spread-counter';
import { type CounterState, isDueForConversion, isUnmet } from './state';

export type Counter = PlainCounter | SpreadCounter;

/** What the counter is wanted for. Only an add begins a life, and a total works without the right to write. */
export type Purpose = 'add' | 'take' | 'total';

/**
 * How long a client remembers that a counter has one bucket. Calls on such a counter do not read its record, so only
 * this limit makes the client look at the record again.
 */
const PLAIN_KNOWN_MS = 1000;

const knownCounters = perDatabase(() => new LRUCache<Bytes, Counter>({ max: 10_000, ttl: PLAIN_KNOWN_MS }));
const upkeepRuns = joiningRuns<void>();

/** What this client last found at the key. */
export function knownCounter(connection: Connection, names: KeyNames): Counter | undefined {
  return knownCounters(connection).get(names.key);
}

/** Throws unless the key is absent, an integer or a marker. */
export async function assertIsCounter(
  connection: Connection,
  names: KeyNames,
  { atKey, marker }: CounterState,
): Promise<void> {
  if (!marker && atKey !== 'none' && atKey !== 'integer') throw await notACounter(connection, names);
}

/** The object that makes calls on a counter in this state. It is remembered for later calls, where that is safe. */
function counterIn(connection: Connection, names: KeyNames, state: CounterState): Counter {
  const counters = knownCounters(connection);
  const known = counters.get(names.key);
  if (known instanceof SpreadCounter && known.follow(state)) return known;
  if (state.life) {
    const spread = new SpreadCounter(connection, names, state);
    // It checks the state with each call, so it may be remembered with no time limit.
    counters.set(names.key, spread, { ttl: 0 });
    return spread;
  }
  const plain = new PlainCounter(connection, names);
  // It is remembered only if a record says that it has one bucket. Otherwise the next add may have to spread it.
  if (state.record?.slots.length === 1) counters.set(names.key, plain);
  else counters.delete(names.key);
  return plain;
}

/** The freeing or the conversion that is due, if any. Both need every bucket's node. */
function upkeepFor(
  connection: Connection,
  names: KeyNames,
  state: CounterState,
): (() => Promise<void>) | undefined {
  const { life, hasEnded } = state;
  if (hasEnded && !isKeptForOldClients(state)) return () => freeBuckets(connection, names, state);
  if (life && !isUnmet(state) && isDueForConversion(life)) {
    return () => convertOldCounter(connection, names, state);
  }
  return undefined;
}

/** Resolves to false if Redis rejects the write. A client that may not write, or is on a replica, can still count. */
async function isAcceptedByRedis(write: Promise<unknown>): Promise<boolean> {
  try {
    await write;
    return true;
  } catch (error) {
    if (isReplyError(error)) return false;
    throw error;
  }
}

/** Frees or converts the counter, if that is due. Resolves to whether it did. */
async function doUpkeep(
  connection: Connection,
  names: KeyNames,
  state: CounterState,
  purpose: Purpose,
): Promise<boolean> {
  const upkeep = upkeepFor(connection, names, state);
  if (!upkeep) return false;
  const run = upkeepRuns(connection, names.key, upkeep);
  if (purpose === 'add') {
    await run;
    return true;
  }
  // A take or a total is right without the upkeep, so it must not wait for a bucket's node that is down.
  const isDone = await unlessSlowOrFailing(isAcceptedByRedis(run));
  return isDone ?? false;
}

/**
 * For a marker that has no living record: whether the counter was made with `cache: true` at this very key, and its
 * record has been evicted. If not, the marker is a stray one, as after a RENAME or a COPY.
 */
function wasEvicted(names: KeyNames, { marker, record }: CounterState): boolean {
  return marker !== undefined && !record && marker.cache && marker.keyHash === hashField(names.key);
}

/**
 * Waits for a write that prepares the counter, and resolves to true. If Redis rejects the write, a total goes on
 * without it and gets false. For an add or a take it rejects.
 */
async function awaitPreparation(purpose: Purpose, write: Promise<unknown>): Promise<boolean> {
  if (purpose === 'total') return isAcceptedByRedis(write);
  await write;
  return true;
}

/**
 * The counter that is at the key now. On the way it frees a life that has ended, converts an old form, and for an add
 * creates the counter. After each such step it reads the state again, since other clients may be doing the same.
 */
export async function loadCounter(
  connection: Connection,
  names: KeyNames,
  purpose: Purpose,
  options: CreationOptions,
): Promise<Counter> {
  for (;;) {
    const state = await freshState(connection, names);
    const counter = counterIn(connection, names, state);
    if (await doUpkeep(connection, names, state, purpose)) continue;
    await assertIsCounter(connection, names, state);

    if (state.marker && !state.life) {
      if (!wasEvicted(names, state)) throw strayMarker(names);
      const isRemoved = await awaitPreparation(purpose, removeKey(connection, names, state));
      if (!isRemoved) return new EvictedCounter(connection, names);
    } else if (isUnmet(state) || (purpose === 'add' && isKeptForOldClients(state))) {
      const isMet = await awaitPreparation(purpose, meetOldCounter(connection, names, state, options));
      if (!isMet) return counter;
    } else if (purpose === 'add' && !state.record) {
      const outcome = await createCounter(connection, names, state, options);
      if (outcome === 'unrecorded') return counter;
    } else {
      return counter;
    }
  }
}
