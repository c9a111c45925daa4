import { KeyNames } from '../../layout/names';
import { nextLook } from '../../protocol/collector/entries';
import { defineKeeper } from '../../protocol/collector/looks';
import { convertOldCounter, freeEndedCounter } from './life';
import { COUNTER, nextDuty } from './state';

// The collector's look at a counter. It also converts one of the old form whose day of grace is over, since until
// then a SET of the key reaches only the first bucket.

defineKeeper(COUNTER, async (connection, { key }, now) => {
  const names = new KeyNames(key);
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
