import { hasCode } from '../../errors';
import { CHUNK_BYTES, placeOf, type ValuePlace } from './chunks';
import type { StoredString, StringState } from './stored-string';

/** Called before each piece is written, with its size. */
type Pace = (bytes: number) => Promise<void>;

const MAX_RETRIES = 20;

/** Stores the present version again in another form, with its TTL. False if a writer got in between. */
async function restore(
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
    if (!hasCode(error, 'VERSION_GONE') || (await stored.readState()).chunks?.id === chunks.id) throw error;
    return false;
  }
}

export function needsChunking({ form, chunks }: StringState): boolean {
  return form === 'plain' || (form === 'chunked' && chunks!.chunkBytes > CHUNK_BYTES);
}

/** From its first step on, wrappers write chunks, so a write that overtakes it does its job. */
export async function toChunked(stored: StoredString, pace?: Pace): Promise<void> {
  await stored.setMerging(false);
  for (let state = await stored.readState(); needsChunking(state); state = await stored.readState()) {
    if (state.form === 'chunked') await restore(stored, state, 'chunks', pace);
    else await stored.sweep(state).then(() => stored.adopt());
  }
}

/** From its first step on, wrappers write a plain string. False if they still never left it alone. */
export async function toPlain(stored: StoredString, pace?: Pace): Promise<boolean> {
  try {
    for (let attempt = 0; attempt < MAX_RETRIES; attempt++) {
      await stored.setMerging(true);
      const state = await stored.readState();
      if (state.form !== 'chunked' || (await restore(stored, state, 'plain', pace))) return true;
    }
    return false;
  } finally {
    await stored.setMerging(false);
  }
}

/** Between chunks and a store. Wrappers write where the value is, so this has to find a pause. False if it found none. */
export async function toPlace(
  stored: StoredString,
  place: 'chunks' | 'store',
  pace?: Pace,
): Promise<boolean> {
  await stored.setMerging(false);
  for (let attempt = 0; attempt < MAX_RETRIES; attempt++) {
    const state = await stored.readState();
    if (state.form === 'plain') await stored.sweep(state).then(() => stored.adopt());
    else if (
      state.form === 'none' ||
      placeOf(state.chunks!) === place ||
      (await restore(stored, state, place, pace))
    ) {
      return true;
    }
  }
  return false;
}
