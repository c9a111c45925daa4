import type { Bytes } from '../redis/bytes';

/** A value as Redis and the local tier keep it: VALUE_MARK and the encoded value, or NOT_FOUND. */
export type Stored = Bytes;

export const VALUE_MARK = '=';
export const NOT_FOUND = '-' as Stored;
