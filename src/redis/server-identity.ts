import { randomUUID } from 'node:crypto';
import type { Bytes } from './bytes';
import type { Delivery, Socket } from './command';
import type { Connection } from './connection';
import { slotOf } from './slots';

const identities = new WeakMap<Socket, Promise<string>>();

/**
 * The `run_id` of the server behind a socket. Undefined if the INFO went by another socket, which may lead to another
 * process.
 */
async function runIdBehind(connection: Connection, socket: Socket): Promise<string | undefined> {
  const address = connection.transport.addressOf(socket);
  const target = address === undefined ? 0 : { address, slot: 0 };
  const delivery: Delivery = {};
  const info = await connection.send<Bytes>(target, 'INFO', ['SERVER'], delivery);
  return delivery.socket === socket ? /^run_id:(\w+)/m.exec(info)?.[1] : undefined;
}

/**
 * Names the server process that answered a command, by its `run_id`. The server is asked once for each socket. If it
 * does not tell, the socket gets a random name, so that a reconnect counts as another process.
 */
export function serverBehind(connection: Connection, { socket }: Delivery): Promise<string> {
  let identity = identities.get(socket!);
  if (!identity) {
    identity = runIdBehind(connection, socket!).then(
      (runId) => runId ?? randomUUID(),
      () => randomUUID(),
    );
    identities.set(socket!, identity);
  }
  return identity;
}

/** Names the server process that has `key` at this moment. */
export async function serverAt(connection: Connection, key: Bytes): Promise<string> {
  const delivery: Delivery = {};
  await connection.send(slotOf(key), 'EXISTS', [key], delivery);
  return serverBehind(connection, delivery);
}
