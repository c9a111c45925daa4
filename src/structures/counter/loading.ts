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
import { PlainCounter } from './plain-counter';
import { freshState, SpreadCounter } from './spread-counter';
import { type CounterState, isDueForConversion, isUnmet } from './state';

export type Counter = PlainCounter | SpreadCounter;

/** What the counter is wanted for. Only an add begins a life, and a total works without the right to write. */
export type Purpose = 'add' | 'take' | 'total';

/** A call on one bucket reads no state, so that is read again after this long, in case the record has gone. */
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
  { holder, marker }: CounterState,
): Promise<void> {
  if (!marker && holder !== 'none' && holder !== 'integer') throw await notACounter(connection, names);
}

function counterIn(connection: Connection, names: KeyNames, state: CounterState): Counter {
  const counters = knownCounters(connection);
  const known = counters.get(names.key);
  if (known instanceof SpreadCounter && known.follow(state)) return known;
  if (state.life) {
    const spread = new SpreadCounter(connection, names, state);
    counters.set(names.key, spread, { ttl: 0 });
    return spread;
  }
  const plain = new PlainCounter(connection, names);
  // Until an add has settled on one bucket, the next add may spread it.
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

/** A client that may not write can still read the count. */
function ignoreRefusal(error: unknown): false {
  if (!isReplyError(error)) throw error;
  return false;
}

/** Takes one step towards a state that `purpose` can work on. Resolves to true if the state is to be read again. */
async function settle(
  connection: Connection,
  names: KeyNames,
  state: CounterState,
  purpose: Purpose,
  options: CreationOptions,
): Promise<boolean> {
  const upkeep = upkeepFor(connection, names, state);
  if (upkeep) {
    const run = upkeepRuns(connection, names.key, upkeep).then(() => true);
    if (purpose === 'add') return run;
    // The answer does not depend on it, so a bucket's node that is down must not hold the call up.
    if (await unlessSlowOrFailing(run.catch(ignoreRefusal))) return true;
  }

  await assertIsCounter(connection, names, state);
  const { marker, record, life } = state;
  if (marker && !life) {
    const wasEvicted = !record && marker.cache && marker.keyHash === hashField(names.key);
    if (!wasEvicted) throw strayMarker(names);
    await removeKey(connection, names, state);
    return true;
  }

  if (isUnmet(state) || (purpose === 'add' && isKeptForOldClients(state))) {
    const meeting = meetOldCounter(connection, names, state, options).then(() => true);
    return purpose === 'total' ? meeting.catch(ignoreRefusal) : meeting;
  }

  if (purpose !== 'add' || record) return false;
  return (await createCounter(connection, names, state, options)) === 'recorded';
}

/** The counter that is at the key now. On the way it frees a life that has ended, and converts an old form. */
export async function loadCounter(
  connection: Connection,
  names: KeyNames,
  purpose: Purpose,
  options: CreationOptions,
): Promise<Counter> {
  for (;;) {
    const state = await freshState(connection, names);
    const counter = counterIn(connection, names, state);
    if (!(await settle(connection, names, state, purpose, options))) return counter;
  }
}
