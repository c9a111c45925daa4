// A scan cursor that keyshard gives to a caller packs three things: a shard, Redis's cursor in that shard, and a
// *stamp*. The stamp is a checksum of the layout and of the server process that the cursor is good for.

/** How many stamps there are. The stamp is the cursor's lowest bits. */
export const STAMPS = 2n ** 24n;

/**
 * Is added to each of keyshard's cursors, to tell it from Redis's own, which are far smaller. The sum still fits a
 * double.
 */
export const OWN_CURSOR = 2n ** 52n;

/** The stamps of one key's cursors. */
export interface CursorStamps {
  /** How many parts the key's elements are in. */
  readonly parts: number;
  /** For a cursor at the start of a part, which is good on any server. */
  readonly atStart: string;
  /** For a cursor inside a part, which is good only on the server process that gave it. */
  readonly inside: string;
}
