import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { ReplyFramer } from '../../src/adapters/sockets/reply-framer';
import { RequestFramer } from '../../src/proxy/request-framer';
import { request } from './keyshard-proxy';
import { HOST } from './server';

export interface Ruling {
  error?: string;
  /** To send instead. */
  words?: string[];
  edit?: (reply: string) => string;
  delayMs?: number;
}

/** A script's source is filled in for EVALSHA, and the name is in upper case. */
export type Rule = (words: string[]) => Ruling | undefined | false;

/** Imitates a service's rule in front of a real server. */
export async function imitate<Result>(
  serverPort: number,
  rule: Rule,
  work: (port: number) => Promise<Result>,
) {
  const [sockets, sources] = [new Set<Socket>(), new Map<string, string>()];
  const listener = createServer({ noDelay: true }, (client) => {
    const server = connect({ port: serverPort, host: HOST, noDelay: true });
    const [requests, replies] = [Object.assign(new RequestFramer(), { isTrusted: true }), new ReplyFramer()];
    const rulings: Ruling[] = [];
    let [partial, written] = ['', Promise.resolve<unknown>(undefined)];
    for (const socket of [client, server]) {
      sockets.add(socket);
      socket.on('error', () => undefined).on('close', () => [client, server].forEach((end) => end.destroy()));
    }
    client.on('data', (chunk: Buffer) => {
      requests.push(chunk);
      for (let frame; (frame = requests.next());) {
        let words = frame.words.map((word, at) =>
          at === 0 ? String(word).toUpperCase() : word.toString('latin1'),
        );
        if (words[0] === 'EVAL')
          sources.set(createHash('sha1').update(words[1]!, 'latin1').digest('hex'), words[1]!);
        if (words[0] === 'EVALSHA' && sources.has(words[1]!))
          words = ['EVAL', sources.get(words[1]!)!, ...words.slice(2)];
        const ruling = rule(words) || {};
        rulings.push(ruling);
        server.write(
          request(
            ruling.error ? 'PING' : (ruling.words?.map((word) => Buffer.from(word, 'latin1')) ?? frame.words),
          ),
        );
      }
    });
    server.on('data', (chunk: Buffer) => {
      let at = 0;
      for (let end; (end = replies.endIn(chunk, at)) >= 0; [at, partial] = [end, '']) {
        const reply = partial + chunk.toString('latin1', at, end);
        const { error, edit, delayMs } = (reply[0] === '>' ? undefined : rulings.shift()) ?? {};
        written = Promise.all([written, delayMs && sleep(delayMs)]).then(() =>
          client.write(error ? `-${error}\r\n` : (edit?.(reply) ?? reply), 'latin1'),
        );
      }
      partial += chunk.toString('latin1', at);
    });
  }).listen(0, HOST);
  await once(listener, 'listening');
  try {
    return await work((listener.address() as AddressInfo).port);
  } finally {
    for (const socket of sockets) socket.destroy();
    listener.close();
  }
}

export interface CloudEndpoint {
  port: number;
  /** Pushes a notice to each connection that has asked for them. */
  announce(type: string, ...details: (string | number)[]): void;
  /** Keeps what clients send from the server, until the function that it returns is called. */
  stall(): () => void;
}

/** Imitates an endpoint of Redis Cloud, which takes CLIENT MAINT_NOTIFICATIONS and then pushes notices. */
export async function imitateCloudEndpoint<Result>(
  serverPort: number,
  work: (endpoint: CloudEndpoint) => Promise<Result>,
) {
  const clients = new Set<Socket>();
  const subscribed = new Set<Socket>();
  let resumed = Promise.resolve();
  const listener = createServer({ noDelay: true }, (client) => {
    const server = connect({ port: serverPort, host: HOST, noDelay: true });
    const requests = Object.assign(new RequestFramer(), { isTrusted: true });
    clients.add(client);
    for (const socket of [client, server])
      socket.on('error', () => undefined).on('close', () => [client, server].forEach((end) => end.destroy()));
    server.pipe(client);
    client.on('data', (chunk: Buffer) => {
      requests.push(chunk);
      for (let frame; (frame = requests.next());) {
        const asksForNotices = String(frame.words[1]).toUpperCase() === 'MAINT_NOTIFICATIONS';
        if (asksForNotices) subscribed.add(client);
        // Any command that is answered with OK will do in its place.
        const bytes = request(asksForNotices ? 'CLIENT NO-EVICT OFF' : frame.words);
        void resumed.then(() => server.write(bytes));
      }
    });
  }).listen(0, HOST);
  await once(listener, 'listening');
  const encoded = (item: string | number) =>
    typeof item === 'number' ? `:${item}\r\n` : `$${item.length}\r\n${item}\r\n`;
  try {
    return await work({
      port: (listener.address() as AddressInfo).port,
      announce(type, ...details) {
        const notice = `>${details.length + 2}\r\n+${type}\r\n:1\r\n${details.map(encoded).join('')}`;
        for (const client of subscribed) client.write(notice);
      },
      stall() {
        let resume = () => {};
        resumed = new Promise((resolve) => (resume = resolve));
        return resume;
      },
    });
  } finally {
    for (const client of clients) client.destroy();
    listener.close();
  }
}
