import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { HOST } from './server';

function placeOf(text: string | RegExp, request: Buffer) {
  return typeof text === 'string' ? request.indexOf(text) : request.toString('latin1').search(text);
}

/** Sits between a client and a server, counts what comes back, and can lose a reply. */
export async function startProxy(serverPort: number) {
  const sockets = new Set<Socket>();
  const proxy = {
    port: 0,
    bytesReceived: 0,
    repliesLost: 0,
    /** The connection is cut after the server has answered a request that this accepts. */
    losesReplyTo: (request: string): boolean => request === '',
    /** For imitating a service. It must keep the reply's length. */
    editsReply: undefined as ((reply: string) => string) | undefined,
    /** The first request with that text reaches the server in two pieces, and the second once `between` has run. */
    cut: undefined as { before: string | RegExp; between(): Promise<unknown> } | undefined,
    close() {
      for (const socket of sockets) socket.destroy();
      listener.close();
    },
  };
  const listener = createServer({ noDelay: true }, (client) => {
    const server = connect({ port: serverPort, host: HOST, noDelay: true });
    let isDoomed = false;
    for (const socket of [client, server]) {
      sockets.add(socket);
      socket.on('error', () => undefined).on('close', () => [client, server].forEach((end) => end.destroy()));
    }
    client.on('data', (request) => {
      isDoomed ||= proxy.losesReplyTo(request.toString('latin1'));
      const { cut } = proxy;
      const at = cut ? placeOf(cut.before, request) : -1;
      if (at < 0) return void server.write(request);
      proxy.cut = undefined;
      client.pause();
      server.write(request.subarray(0, at));
      server.once(
        'data',
        () => void cut!.between().then(() => (server.write(request.subarray(at)), client.resume())),
      );
    });
    server.on('data', (reply) => {
      proxy.bytesReceived += reply.length;
      if (!isDoomed)
        return void client.write(proxy.editsReply?.(reply.toString('latin1')) ?? reply, 'latin1');
      proxy.repliesLost++;
      server.destroy();
    });
  }).listen(0, HOST);
  await once(listener, 'listening');
  proxy.port = (listener.address() as AddressInfo).port;
  return proxy;
}
