import { KeyshardError } from '../errors';
import type { Bytes } from './bytes';
import type { Arg } from './command';
import type { Connection } from './connection';
import { primaries, type Primary } from './nodes';

const KEYS_PER_SCAN = 500;

export function escapeGlob(literal: Bytes): Bytes {
  return literal.replace(/[\\*?[\]]/g, '\\$&') as Bytes;
}

/** Pages of one node's key names. A name may repeat. */
export async function* scanNode(
  connection: Connection,
  node: Primary,
  match?: Bytes,
): AsyncGenerator<Bytes[]> {
  const filter: Arg[] = match === undefined ? [] : ['MATCH', match];
  let cursor = '0' as Bytes;
  do {
    const page = await connection.send<[Bytes, Bytes[]]>(node, 'SCAN', [
      cursor,
      ...filter,
      'COUNT',
      KEYS_PER_SCAN,
    ]);
    cursor = page[0];
    if (page[1].length > 0) yield page[1];
  } while (cursor !== '0');
}

/** Pages of the key names on every primary. */
export async function* scanKeyspace(connection: Connection, match: Bytes): AsyncGenerator<Bytes[]> {
  const nodes = await primaries(connection);
  for (const node of nodes) yield* scanNode(connection, node, match);
  await assertSameTopology(connection, nodes);
}

/** A cursor means nothing to another server, so a scan that crossed a failover has missed keys. */
export async function assertSameTopology(connection: Connection, before: Primary[]): Promise<void> {
  const shape = (nodes: Primary[]): string =>
    JSON.stringify(nodes.map((node) => [node.address, node.ranges]));
  if (shape(await primaries(connection)) !== shape(before)) {
    throw new KeyshardError(
      'UNAVAILABLE',
      'The cluster changed during the scan, so keys may have been missed. Run it again.',
    );
  }
}
