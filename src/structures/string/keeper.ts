import { nextLook } from '../../protocol/collector/entries';
import { defineKeeper, graceFor } from '../../protocol/collector/looks';
import { CHUNKED_STRING, StoredString } from './stored-string';

// The collector's look at a chunked string.

defineKeeper(CHUNKED_STRING, async (connection, entry, now) => {
  const stored = new StoredString(connection, entry.key);
  const state = await stored.readState();
  if (state.form === 'chunked') {
    await stored.bringIntoStep(state);
    return nextLook(state.deadline, now);
  }
  const grace = state.chunks && (await graceFor(connection, entry, now));
  if (grace) return grace;
  return (await stored.sweep(state)) ? 'freed' : 'not found';
});
