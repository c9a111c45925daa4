import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Arg } from '../redis/command';
import { CursorWalk, type ReadPage, type WalkOptions } from '../redis/cursor-walk';
import type { Placement } from './placement';

/** Which elements a scan gives, and how much of each. */
export interface ScanFilter {
  /** Only fields that match this pattern. */
  readonly match?: Bytes;
  /** The server is asked to leave the values out, which only a newer one can. They then count as empty. */
  readonly onlyFields?: boolean;
}

interface PartWalkOptions extends WalkOptions, ScanFilter {
  /** Only the parts from `first` up to, but not including, `end`. */
  first?: number;
  end?: number;
}

export function withEmptyValues(fields: Bytes[]): Bytes[] {
  return fields.flatMap((field) => [field, NO_BYTES]);
}

/** A walk over the parts of one placement. */
export function startWalk(
  placement: Pick<Placement, 'connection' | 'type' | 'parts' | 'shrinkingParts' | 'scan'>,
  options: PartWalkOptions = {},
): CursorWalk {
  const { connection, type } = placement;
  const { match, onlyFields, first = 0, end = placement.parts, ...walkOptions } = options;
  const matching: Arg[] = match === undefined ? [] : ['MATCH', match];
  const read: ReadPage = (part, cursor, count, delivery) => {
    const args: Arg[] = [cursor, ...matching, 'COUNT', count];
    if (!onlyFields) return placement.scan(first + part, args, delivery);
    const scanning = placement.scan(first + part, [...args, type.onlyFields!], delivery);
    return scanning.then(([next, fields]) => [next, withEmptyValues(fields)]);
  };
  const breakAt = Math.min(placement.shrinkingParts ?? 0, end) - first;
  return new CursorWalk(connection, end - first, type.scanWidth, read, { ...walkOptions, breakAt });
}
