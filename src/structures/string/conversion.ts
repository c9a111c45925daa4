import { hasCode } from '../../errors';
import { CHUNK_BYTES, placeOf, type ValuePlace } from './chunks';
import type { StoredString, StringState } from './stored-string';

// How a migration moves one string between a plain key, chunks and a store, while it is in use.

/** Called before each piece is written, with its size. */
type Pace = (bytes: number) => Promise<void>;

const MAX_RETRIES = 20;

/** Stores the present version again in another form, with its TTL. False if a writer got in between. */
async function rewrite(
  stored: StoredString,
  state: StringState,
  place: ValuePlace,
  pace?: Pace,
): Promise<boolean> {
  const chunks = state.chunks!;
  async function* paced(): AsyncGenerator<Buffer> {
    for await (const piece of stored.read(chunks)) {
      await pace?.(piece.length);
      yield piece;
    }
  }
  try {
    return await stored.stage(paced(), place, chunks.version, (staged) =>
      stored.commit(state, staged, 'KEEP'),
    );
  } catch (error) {
    if (!hasCode(error, 'VERSION_GONE')) throw error;
    const latest = await stored.readState();
    const wasReplaced = latest.chunks?.id !== chunks.id;
    if (!wasReplaced) throw error;
    return false;
  }
}

/** Makes a plain string the one big chunk of a version. Chunks that an earlier value left behind are freed first. */
async function adoptPlain(stored: StoredString, state: StringState): Promise<void> {
  await stored.sweep(state);
  await stored.adopt();
}

/** True for a plain string, and for one that has been adopted but not yet cut up. */
export function needsChunking({ form, chunks }: StringState): boolean {
  return form === 'plain' || (form === 'chunked' && chunks!.chunkBytes > CHUNK_BYTES);
}

/**
 * Cuts a plain string into chunks. Once the string is adopted, wrappers write chunks, so a write that overtakes the
 * conversion also completes it.
 */
export async function toChunked(stored: StoredString, pace?: Pace): Promise<void> {
  await stored.stopMerging();
  for (;;) {
    const state = await stored.readState();
    if (!needsChunking(state)) return;
    if (state.form === 'chunked') await rewrite(stored, state, 'chunks', pace);
    else await adoptPlain(stored, state);
  }
}

/**
 * Makes a chunked string plain. While it runs, wrappers write a plain string, so a write that overtakes the conversion
 * also completes it. False if writers still got in the way of every attempt.
 */
export async function toPlain(stored: StoredString, pace?: Pace): Promise<boolean> {
  try {
    for (let attempt = 0; attempt < MAX_RETRIES; attempt++) {
      await stored.startMerging();
      const state = await stored.readState();
      if (state.form !== 'chunked') return true;
      if (await rewrite(stored, state, 'plain', pace)) return true;
    }
    return false;
  } finally {
    await stored.stopMerging();
  }
}

/**
 * Moves a value into chunks or into a store. Wrappers go on writing where the value is, so this needs a pause between
 * two of their writes. False if it found none.
 */
export async function toPlace(
  stored: StoredString,
  place: 'chunks' | 'store',
  pace?: Pace,
): Promise<boolean> {
  await stored.stopMerging();
  for (let attempt = 0; attempt < MAX_RETRIES; attempt++) {
    const state = await stored.readState();
    if (state.form === 'plain') {
      await adoptPlain(stored, state);
      continue;
    }
    if (state.form === 'none' || placeOf(state.chunks!) === place) return true;
    if (await rewrite(stored, state, place, pace)) return true;
  }
  return false;
}
