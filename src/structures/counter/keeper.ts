import { KeyNames } from '../../layout/names';
import { nextLook } from '../../protocol/collector/entries';
import { defineKeeper, graceFor } from '../../protocol/collector/looks';
import { convertOldCounter, freeEndedCounter } from './life';
import { COUNTER, type CounterState, hasOldFormat, nextDuty, readState } from './state';

// What the collector does with a counter in its index: it frees the buckets of one that has ended. It also converts one
// of the old form whose day of grace is over, since until then a SET of the key reaches only the first bucket.

/**
 * Whether a counter that seems to have ended could come back. A raw command may only have renamed its key, and if the
 * key is renamed back, the counter needs its buckets again.
 */
function mayReturn({ record, hasEnded }: CounterState): boolean {
  return record !== undefined && hasEnded && !record.ended && !hasOldFormat(record);
}

defineKeeper(COUNTER, async (connection, entry, now) => {
  const names = new KeyNames(entry.key);
  const found = await readState(connection, names);
  if (mayReturn(found)) {
    const grace = await graceFor(connection, entry, now);
    if (grace) return grace;
  }

  let state = await freeEndedCounter(connection, names, found);
  const convertsAt = state.life?.convertsAt ?? Infinity;
  if (convertsAt <= now) {
    await convertOldCounter(connection, names, state);
    state = await freeEndedCounter(connection, names);
  }
  const { record, hasEnded, deadline } = state;
  if (!record) return 'not found';
  // An ended counter keeps its record only for clients of 0.2.0, until its day of grace is over.
  if (hasEnded) return { at: record.convertsAt!, reason: 'gone' };
  return nextLook(nextDuty(record, deadline), now);
});
