import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { type AddressInfo, createServer } from 'node:net';
import { join } from 'node:path';
import { Redis } from 'ioredis';
import { adopt, kill, scratchFolder } from './children';
import { type Binary, redisBinary } from './redis-binary';
import { until } from './wait';

export const HOST = '127.0.0.1';

export async function freePort() {
  const listener = createServer().listen(0, HOST);
  await once(listener, 'listening');
  const { port } = listener.address() as AddressInfo;
  await once(listener.close(), 'close');
  return port;
}

export function quiet<Client extends { on(event: 'error', listener: () => void): unknown }>(client: Client) {
  client.on('error', () => undefined);
  return client;
}

/** The section of INFO that has `field`. Tests poll INFO, and one section costs the server far less than all of them. */
function sectionWith(field: string) {
  if (/^(role|connected_slaves|slave\d+|master_\w+)$/.test(field)) return 'replication';
  if (field.startsWith('cmdstat_')) return 'commandstats';
  if (field.startsWith('latency_percentiles_')) return 'latencystats';
  return 'default';
}

/** One Redis process on a free loopback port, with a client for setting it up and looking into it. */
export class Server {
  readonly folder = scratchFolder();
  port = 0;
  admin!: Redis;
  process!: ChildProcess;

  private constructor(
    private readonly mode: string[],
    private readonly binary: Binary,
  ) {}

  /** `config` gives lines of redis.conf. Its function form is called again if a port turns out to be taken. */
  static async start(
    config: string[] | (() => Promise<string[]>) = [],
    mode: string[] = [],
    binary = redisBinary(),
  ) {
    for (let attempt = 1; ; attempt++) {
      const server = new Server(mode, binary);
      server.port = await freePort();
      const lines = [`port ${server.port}`, `bind ${HOST}`, `dir "${server.folder}"`];
      if (mode.length === 0)
        lines.push('save ""', 'repl-diskless-sync-delay 0', 'enable-debug-command local');
      lines.push(...(Array.isArray(config) ? config : await config()));
      writeFileSync(join(server.folder, 'redis.conf'), `${lines.join('\n')}\n`);
      try {
        await server.launch();
      } catch (error) {
        if (attempt < 3) continue;
        throw error;
      }
      server.admin = quiet(
        new Redis({
          host: HOST,
          port: server.port,
          protocol: 2,
          retryStrategy: () => 20,
          maxRetriesPerRequest: 100,
        }),
      );
      return server;
    }
  }

  /** Also starts it again after `crash`, from the same folder. */
  async launch(flags: string[] = []) {
    const { command, env } = this.binary;
    const child = (this.process = adopt(
      spawn(command, [join(this.folder, 'redis.conf'), ...this.mode, ...flags], { env }),
    ));
    let log = '';
    for (const stream of [child.stdout, child.stderr])
      stream.on('data', (chunk) => (log = (log + String(chunk)).slice(-20_000)));
    // Only this process's own log proves that the port is not somebody else's.
    await until(
      'Redis is up',
      () => child.exitCode !== null || /Ready to accept connections|\+monitor/.test(log),
    );
    if (child.exitCode !== null) throw new Error(`Redis did not start:\n${log}`);
  }

  async info(field: string) {
    return new RegExp(`^${field}:(.*)$`, 'm').exec(await this.admin.info(sectionWith(field)))?.[1];
  }

  crash() {
    return kill(this.process);
  }

  /** A clean restart that loses nothing. The new process has another hash seed. */
  async restart() {
    await this.admin.save();
    await this.crash();
    await this.launch();
  }

  async stop() {
    this.admin.disconnect();
    await this.crash();
  }
}
