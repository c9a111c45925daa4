import { randomBytes } from 'node:crypto';
import { KeyshardError } from '../../errors';
import { parseRecord, unreadable } from '../../layout/formats';
import { CHUNKS_POINTER } from '../../layout/kinds';
import type { KeyNames } from '../../layout/names';
import type { Bytes } from '../../redis/bytes';
import { quoted } from '../../redis/quoting';

/**
 * The size of a chunk. The `commit` script is passed the names of all old and new chunks of a value, and at this size
 * they are few enough even for the longest string.
 */
export const CHUNK_BYTES = 300_000;

/**
 * The format of a value whose bytes are in Redis. Only a value in a store needs format 2, so older clients can still
 * read all others.
 */
export const IN_REDIS_FORMAT = 1;

/** One version of the value. Its chunks never change. */
export interface Chunks {
  readonly format: number;
  /** Names the chunks. */
  readonly id: string;
  /** Stays the same when only the chunking changes. */
  readonly version: string;
  readonly size: number;
  readonly chunkBytes: number;
  readonly count: number;
  /**
   * For a value in a store: how many parts it has there. Its one chunk holds the parts' digests, and the parts are kept
   * for as long as that chunk exists.
   */
  readonly parts?: number;
}

export type ValuePlace = 'plain' | 'chunks' | 'store';

export function placeOf({ parts }: Chunks): ValuePlace {
  return parts === undefined ? 'chunks' : 'store';
}

/** A random id, for a version's chunks or for a reader. */
export function freshId(): string {
  return randomBytes(8).toString('hex');
}

export function chunkKey(names: KeyNames, id: string, index: number): Bytes {
  return names.companion(`chunk.${id}.${index}`);
}

/** The text that stands at the user's key, and names a version. `chunksIn` reads it. */
export function pointerTo(chunks: object): Bytes {
  return `${CHUNKS_POINTER}${JSON.stringify(chunks)}` as Bytes;
}

export function chunksIn(pointer: Bytes, label: string): Chunks {
  const isSound = ({ size, chunkBytes, count }: Chunks): boolean =>
    [size, chunkBytes, count].every(Number.isInteger);
  const json = pointer.slice(CHUNKS_POINTER.length);
  return parseRecord('string', json, label, isSound) ?? unreadable(label, 'pointer');
}

export function newChunksGone(key: Bytes): KeyshardError {
  return new KeyshardError(
    'VERSION_GONE',
    `Nothing was written to ${quoted(key)}: its new chunks expired or were evicted first. Write it again.`,
  );
}

export function chunkGone(key: Bytes): KeyshardError {
  return new KeyshardError(
    'VERSION_GONE',
    `A chunk of ${quoted(key)} is gone: it has expired or been evicted. Read it again; if that fails too, set it again.`,
  );
}
