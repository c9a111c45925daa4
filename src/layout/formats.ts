import { KeyshardError } from '../errors';

/** The newest format of each kind of stored record. Each kind is numbered separately, and its older formats still open. */
export const FORMATS = { collection: 3, object: 1, string: 2, counter: 2, ledger: 1 };

export interface Versioned {
  readonly format: number;
}

/**
 * Parses a stored record of that `kind`, and gives undefined if `json` is not one. It throws if the record is in a
 * newer format. `json` may be a user's own value, so no error quotes it.
 */
export function parseRecord<Stored extends Versioned>(
  kind: keyof typeof FORMATS,
  json: string,
  owner: string,
  isSound: (record: Stored) => boolean,
): Stored | undefined {
  try {
    const record = JSON.parse(json) as Stored;
    if (!Number.isInteger(record.format) || record.format < 1) return undefined;
    if (record.format <= FORMATS[kind]) return isSound(record) ? record : undefined;
    throw new KeyshardError(
      'NEWER_FORMAT',
      `${owner} is stored in format ${record.format}, and this keyshard reads up to format ${FORMATS[kind]}. Upgrade keyshard.`,
    );
  } catch (error) {
    if (error instanceof KeyshardError) throw error;
    // It is not JSON, or it lacks a part that `isSound` looked into.
    return undefined;
  }
}

/** Throws the error for a key whose stored `record` could not be parsed. */
export function unreadable(owner: string, record: string): never {
  throw new KeyshardError(
    'LAYOUT_DAMAGED',
    `${owner} is damaged: its ${record} is not readable. Restore it from a backup, or delete it.`,
  );
}
