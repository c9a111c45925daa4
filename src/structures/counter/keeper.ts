import { KeyNames } from '../../layout/names';
import { nextLook } from '../../protocol/collector/entries';
import { defineKeeper, graceFor } from '../../protocol/collector/looks';
import { convertOldCounter, freeEndedCounter } from './life';
import { COUNTER, isOldForm, nextDuty, readState } from './state';

// The collector's look at a counter. It also converts one of the old form whose day of grace is over, since until
// then a SET of the key reaches only the first bucket.

defineKeeper(COUNTER, async (connection, entry, now) => {
  const names = new KeyNames(entry.key);
  const found = await readState(connection, names);
  // The key may only have been renamed by a raw command. If it is renamed back, the counter needs its buckets again.
  const mayReturn = found.hasEnded && !found.record!.ended && !isOldForm(found.record!);
  const grace = mayReturn && (await graceFor(connection, entry, now));
  if (grace) return grace;

  let state = await freeEndedCounter(connection, names);
  const convertsAt = state.life?.convertsAt ?? Infinity;
  if (convertsAt <= now) {
    await convertOldCounter(connection, names, state);
    state = await freeEndedCounter(connection, names);
  }
  const { record, hasEnded, deadline } = state;
  if (!record) return 'not found';
  return hasEnded ? { at: record.convertsAt!, reason: 'gone' } : nextLook(nextDuty(record, deadline), now);
});
