import { encode } from '../adapters/sockets/resp';
import { forEachInSlices } from '../collections/in-slices';
import type { Reply, Shape } from '../redis/replies';

// A long list takes a long time to encode, and may not fit in one string. So it is encoded in slices.

const SLICE_BYTES = 200_000;
/** What the protocol adds to a value, roughly. */
const FRAMING_BYTES = 10;
/**
 * The shapes of lists whose items are all of one kind, or come in pairs. A slice with an even number of items has the
 * same shape as the whole list.
 */
const PLAIN_LISTS: ReadonlySet<Shape> = new Set([
  'hits',
  'integers',
  'map',
  'members',
  'pairs',
  'positions',
  'scored',
  'scores',
  'texts',
]);

/** About how many bytes a reply has once it is encoded. */
function sizeOf(reply: Reply): number {
  if (typeof reply === 'string') return reply.length + FRAMING_BYTES;
  let size = FRAMING_BYTES;
  if (Array.isArray(reply)) for (const item of reply) size += sizeOf(item);
  return size;
}

export async function sizeOfList(items: Reply[]): Promise<number> {
  let size = 0;
  await forEachInSlices(items, (item) => {
    size += sizeOf(item);
  });
  return size;
}

/** Whether it is a list of more than one slice. */
export function isLongList(reply: Reply, shape: Shape): reply is Reply[] {
  return Array.isArray(reply) && PLAIN_LISTS.has(shape) && endOfSlice(reply, 0) < reply.length;
}

function endOfSlice(items: Reply[], start: number): number {
  let end = start;
  for (let size = 0; end < items.length && (size < SLICE_BYTES || end % 2 === 1); end++) {
    size += sizeOf(items[end]!);
  }
  return end;
}

/** The pieces that together are the encoded list. */
export function* encodeInSlices(items: Reply[], shape: Shape, protocol: number): Generator<Buffer> {
  for (let start = 0; start < items.length;) {
    const end = endOfSlice(items, start);
    const frame = encode(items.slice(start, end), shape, protocol);
    const bodyAt = frame.indexOf('\n') + 1;
    if (start === 0) {
      // The first slice's own header shows the kind of list, and whether it counts items or pairs.
      const kind = frame.toString('latin1', 0, 1);
      const itemsPerEntry = end / Number(frame.toString('latin1', 1, bodyAt));
      yield Buffer.from(`${kind}${items.length / itemsPerEntry}\r\n`);
    }
    yield frame.subarray(bodyAt);
    start = end;
  }
}
