import { nextLook } from '../../protocol/collector/entries';
import { defineKeeper, graceFor } from '../../protocol/collector/looks';
import { CHUNKED_STRING, StoredString } from './stored-string';

// What the collector does with a chunked string in its index: it frees the chunks once the user's key has gone.

defineKeeper(CHUNKED_STRING, async (connection, entry, now) => {
  const stored = new StoredString(connection, entry.key);
  const state = await stored.readState();
  if (state.form === 'chunked') {
    await stored.bringIntoStep(state);
    return nextLook(state.deadline, now);
  }
  if (!state.chunks) return 'not found';
  const grace = await graceFor(connection, entry, now);
  if (grace) return grace;
  const isFreed = await stored.sweep(state);
  return isFreed ? 'freed' : 'not found';
});
