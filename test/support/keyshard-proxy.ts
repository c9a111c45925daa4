import { readFileSync } from 'node:fs';
import { connect } from 'node:net';
import { ReplyFramer } from '../../src/adapters/sockets/reply-framer';
import { kill } from './children';
import { startCli } from './cli';
import { connectTo } from './deployment';
import { HOST } from './server';
import { until } from './wait';

export type Line = string | (string | Buffer)[];

export function request(line: Line) {
  const words = (typeof line === 'string' ? line.split(' ') : line).map((word) =>
    Buffer.from(word).toString('latin1'),
  );
  return Buffer.from(
    `*${words.length}\r\n${words.map((word) => `$${word.length}\r\n${word}\r\n`).join('')}`,
    'latin1',
  );
}

/** A client that shows each reply's bytes. */
export class BareClient {
  readonly socket;
  readonly closed: Promise<unknown>;
  private readonly frames: string[] = [];
  private wake = () => {};

  constructor(port: number) {
    const framer = new ReplyFramer();
    let partial = '';
    this.socket = connect({ host: HOST, port, noDelay: true }).on('error', () => undefined);
    this.closed = new Promise((resolve) => this.socket.once('close', resolve)).then(() => this.wake());
    this.socket.on('data', (chunk: Buffer) => {
      let at = 0;
      for (let end; (end = framer.endIn(chunk, at)) >= 0; [at, partial] = [end, ''])
        this.frames.push(partial + chunk.toString('latin1', at, end));
      partial += chunk.toString('latin1', at);
      this.wake();
    });
  }

  write(...lines: Line[]) {
    this.socket.write(Buffer.concat(lines.map(request)));
  }

  /** Fewer if the connection closes first. */
  async read(count = 1) {
    while (this.frames.length < count && !this.socket.closed)
      await new Promise<void>((resolve) => (this.wake = resolve));
    return this.frames.splice(0, count);
  }

  ask(...lines: Line[]) {
    this.write(...lines);
    return this.read(lines.length);
  }
}

/** Runs `work` with the real command in front of `url`, and ends it afterwards. */
export async function withProxy<Result>(
  url: string,
  flags: (string | number)[],
  work: (proxy: Awaited<ReturnType<typeof start>>) => Promise<Result>,
  env = {},
) {
  const proxy = await start(url, flags, env);
  try {
    return await work(proxy);
  } finally {
    await proxy.stop();
  }
}

async function start(url: string, flags: (string | number)[], env: object) {
  const { child, output, result } = startCli(url, ['proxy', '--port', 0, '--json', ...flags], { env });
  await until('the proxy listens', () => output.stdout.includes('}') || child.exitCode !== null);
  if (child.exitCode !== null) throw new Error(output.stderr);
  const { port, metricsPort } = JSON.parse(output.stdout) as { port: number; metricsPort?: number };
  const get = (path: string) => fetch(`http://${HOST}:${metricsPort}${path}`);
  const clients: { disconnect(): void }[] = [];
  return {
    port,
    child,
    output,
    result,
    /** This and `metric` need `--metrics-port`. */
    get,
    /** `name` is what follows `keyshard_proxy_`, with its labels. NaN if there is no such series. */
    async metric(name: string) {
      const lines = (await (await get('/metrics')).text()).split('\n');
      return Number(lines.find((line) => line.startsWith(`keyshard_proxy_${name} `))?.split(' ')[1]);
    },
    bare: () => new BareClient(port),
    connect(options = {}) {
      const client = connectTo({ kind: 'standalone', ports: [port] }, options);
      clients.push(client);
      return client;
    },
    /** It needs Linux. */
    residentBytes: () =>
      1024 * Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${child.pid}/status`, 'utf8'))![1]),
    async stop() {
      for (const client of clients) client.disconnect();
      if (child.exitCode !== null && child.exitCode !== 0)
        throw new Error(`The proxy crashed: ${output.stderr}`);
      await kill(child);
    },
  };
}
