import { nextLook } from '../../protocol/collector/entries';
import { defineKeeper } from '../../protocol/collector/looks';
import { CHUNKED_STRING, StoredString } from './stored-string';

// The collector's look at a chunked string.

defineKeeper(CHUNKED_STRING, async (connection, { key }, now) => {
  const stored = new StoredString(connection, key);
  const state = await stored.readState();
  if (state.form === 'chunked') {
    await stored.bringIntoStep(state);
    return nextLook(state.deadline, now);
  }
  return (await stored.sweep(state)) ? 'freed' : 'not found';
});
