import { KeyNames } from '../../layout/names';
import { nextLook } from '../../protocol/collector/entries';
import { defineKeeper } from '../../protocol/collector/looks';
import { freeEndedCounter } from './life';
import { COUNTER } from './state';

// The collector's look at a counter.

defineKeeper(COUNTER, async (connection, { key }, now) => {
  const { record, hasEnded, deadline } = await freeEndedCounter(connection, new KeyNames(key));
  if (!record) return 'not found';
  return hasEnded ? { at: record.convertsAt!, reason: 'gone' } : nextLook(deadline, now);
});
