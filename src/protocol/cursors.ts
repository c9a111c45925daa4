// A cursor that is handed out packs a shard, Redis's cursor in that shard, and a *stamp*: a checksum of the layout and
// the server process that it is good for.

/** How many stamps there are. The stamp is the cursor's lowest bits. */
export const STAMPS = 2n ** 24n;

/** Is added to a cursor that is handed out. Redis's own are far smaller, and a double still holds ours. */
export const OWN_CURSOR = 2n ** 52n;

/** The stamps of one key's cursors. */
export interface CursorStamps {
  readonly parts: number;
  /** For a cursor at the start of a part, which is good on any server. */
  readonly atStart: string;
  readonly inside: string;
}
