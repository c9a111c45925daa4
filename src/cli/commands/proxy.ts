import { X509Certificate } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import type { AddressInfo } from 'node:net';
import { createSecureContext, type TlsOptions } from 'node:tls';
import { setFlagsFromString } from 'node:v8';
import { type Command, InvalidArgumentError } from 'commander';
import { Cluster } from 'ioredis';
import { connectionOf } from '../../adapters/connection-of';
import { Login } from '../../adapters/sockets/login';
import { invalidArgument } from '../../arguments';
import { Scope } from '../../execute/scope';
import { messageOf } from '../../errors';
import type { MonitoringServer } from '../../proxy/monitoring-server';
import { ProxyServer } from '../../proxy/proxy-server';
import { RedisHealth } from '../../proxy/redis-health';
import { largestReplyMemory, ReplyMemory } from '../../proxy/reply-memory';
import { formatBytes } from '../../quantities';
import { Servers } from '../../adapters/sockets/servers';
import { toBytes } from '../../redis/bytes';
import { type Address, describeAddress, type Endpoint } from '../address';
import { type Context, defineAction } from '../context';
import {
  addPlacementFlags,
  parseBytes,
  parseCount,
  type PlacementFlags,
  repeated,
  togetherIn,
} from '../flags';
import { printLines, withTime } from '../output';

const RECONNECT_MS = 250;
const SMALLEST_REPLY_MEMORY = 10_000_000;

interface Flags extends PlacementFlags {
  keys: string[];
  shards?: number;
  cache?: boolean;
  assumeNoEviction?: boolean;
  host: string;
  port: number;
  announce?: Endpoint;
  metricsPort?: number;
  maxReplyMemory?: number;
  tlsCert?: string;
  tlsKey?: string;
  tlsCa?: string;
}

function parsePort(text: string): number {
  if (/^\d{1,5}$/.test(text) && Number(text) < 65_536) return Number(text);
  throw new InvalidArgumentError('It must be a port number.');
}

function parseEndpoint(text: string): Endpoint {
  const [, ipv6, name, port] = /^(?:\[([\da-f:.]+)\]|([\w.-]+)):([1-9]\d*)$/i.exec(text) ?? [];
  if (port === undefined) {
    throw new InvalidArgumentError('It must be a host and a port, such as proxy.internal:6380.');
  }
  return { host: name ?? ipv6!, port: parsePort(port) };
}

function parseReplyMemory(text: string): number {
  const bytes = parseBytes(text);
  const most = largestReplyMemory();
  if (bytes >= SMALLEST_REPLY_MEMORY && bytes <= most) return bytes;
  const range = `from ${formatBytes(SMALLEST_REPLY_MEMORY)} to ${formatBytes(most)}`;
  throw new InvalidArgumentError(
    `It must be ${range}, which is half of Node's heap. NODE_OPTIONS=--max-old-space-size=<MB> makes that larger.`,
  );
}

function tlsOptions({ tlsCert, tlsKey, tlsCa }: Flags): TlsOptions | undefined {
  if (tlsCert === undefined && tlsKey === undefined && tlsCa === undefined) return undefined;
  if (tlsCert === undefined || tlsKey === undefined) {
    throw invalidArgument('TLS needs both --tls-cert and --tls-key.');
  }
  try {
    const cert = readFileSync(tlsCert);
    const key = readFileSync(tlsKey);
    const ca = tlsCa === undefined ? undefined : readFileSync(tlsCa);
    // These two objects are made only to check the files, so that a bad one fails at start-up and not at the first
    // connection.
    createSecureContext({ cert, key, ca });
    if (ca) new X509Certificate(ca);
    return { cert, key, ca, requestCert: ca !== undefined };
  } catch (error) {
    throw invalidArgument(
      `The TLS files must be readable, in PEM form, and the key must be the certificate's: ${messageOf(error)}`,
    );
  }
}

function isLoopback(address: string): boolean {
  return address.startsWith('127.') || address === '::1';
}

function log(line: string): void {
  printLines(process.stderr, [withTime(line)]);
}

/**
 * Sends process warnings to the log, since the library reports some problems that way. Node's own listener would print
 * them without a timestamp.
 */
function logWarnings(): void {
  process.removeAllListeners('warning');
  process.on('warning', ({ code, name, message }: NodeJS.ErrnoException) =>
    log(`${code ?? name}: ${message}`),
  );
}

function cannotListen(flag: string): (error: unknown) => never {
  return (error) => {
    throw invalidArgument(`Cannot listen there: ${messageOf(error)}. Change ${flag}.`);
  };
}

async function findServers(context: Context<Flags>): Promise<Servers> {
  const { endpoints, path, family, tls, db } = context.address;
  const client = await context.connect();
  // Other commands give up on a cluster that stays away. The proxy waits for it.
  if (client instanceof Cluster) client.options.clusterRetryStrategy = () => RECONNECT_MS;
  const first = { ...(endpoints[0] ?? { host: 'localhost', port: 0 }), path, family, tls };
  return Servers.behind(connectionOf(client), first, db);
}

/** The commands that log a connection in as the user in the URL. */
function greetingFor({ username, password }: Address): Buffer[] {
  const words = username === undefined ? [password] : [username, password ?? ''];
  return new Login(words.flatMap((word) => (word === undefined ? [] : [Buffer.from(word)]))).greeting;
}

/** The metrics' library is loaded only if it is needed, since every command of the CLI loads this file. */
function monitoringOf(proxy: ProxyServer, health: RedisHealth): MonitoringServer {
  const load = createRequire(__filename);
  const { MonitoringServer } = load(
    '../../proxy/monitoring-server',
  ) as typeof import('../../proxy/monitoring-server');
  return new MonitoringServer(proxy, health);
}

function announce(context: Context<Flags>, bound: AddressInfo, metricsPort: number | undefined): void {
  const host = bound.address;
  if (!isLoopback(host)) {
    context.display.onNotice(
      'Redis will see every client as coming from this machine, so its protected mode will not stop them. Give Redis a password.',
    );
  }
  const at = (port: number): string => describeAddress({ endpoints: [{ host, port }] });
  const lines = [`Listening on ${at(bound.port)}, in front of ${describeAddress(context.address)}.`];
  if (metricsPort !== undefined) lines.push(`Serving /metrics and /healthz on ${at(metricsPort)}.`);
  context.result({ host, port: bound.port, metricsPort }, lines);
}

async function serve(context: Context<Flags>): Promise<void> {
  const { flags, signal } = context;
  const { keys, shards, cache, assumeNoEviction, host, port, metricsPort } = flags;
  const scope = new Scope(
    { keys, shards, together: togetherIn(flags), cache, assumeNoEviction },
    toBytes(flags.keyPrefix ?? ''),
  );
  const listening = { host, port, tls: tlsOptions(flags), announced: flags.announce };
  // By default V8 lets the heap grow to four times what is in use before it collects garbage. The garbage of each big
  // read would then stay for a long time.
  setFlagsFromString('--heap-growing-percent=30');
  logWarnings();
  const servers = await findServers(context);
  const proxy = new ProxyServer(servers, scope, listening, new ReplyMemory(flags.maxReplyMemory));
  const health = new RedisHealth(servers, greetingFor(context.address), log);
  const monitoring = metricsPort === undefined ? undefined : monitoringOf(proxy, health);
  try {
    const bound = await proxy.listen().catch(cannotListen('--host or --port'));
    const forMetrics = { host: bound.address, port: metricsPort! };
    const metricsBound = await monitoring?.listen(forMetrics).catch(cannotListen('--metrics-port'));
    announce(context, bound, metricsBound?.port);
    if (!signal.aborted) await once(signal, 'abort');
  } finally {
    monitoring?.close();
    health.close();
    await proxy.close();
  }
}

export function addProxy(program: Command): void {
  const command = program
    .command('proxy')
    .description('a Redis endpoint through which any client can use sharded keys')
    .requiredOption(
      '--keys <pattern>',
      'a key or SCAN pattern that may be sharded; repeat it for more',
      repeated,
    )
    .option('--shards <n>', 'create matching keys with this many shards', parseCount)
    .option('--cache', 'with --shards, allow a server that may evict')
    .option('--assume-no-eviction', 'with --shards, for a server that blocks INFO')
    .option('--host <address>', 'where to listen', '127.0.0.1')
    .option('--port <n>', 'the port to listen on; 0 takes a free one', parsePort, 6380)
    .option('--announce <host:port>', 'the address that cluster clients are told to use', parseEndpoint)
    .option('--metrics-port <n>', 'serve /metrics and /healthz on this port', parsePort)
    .option(
      '--max-reply-memory <size>',
      'the memory for the replies of all clients (default: 512MB)',
      parseReplyMemory,
    )
    .option('--tls-cert <file>', 'serve TLS with this certificate')
    .option('--tls-key <file>', "the certificate's private key")
    .option('--tls-ca <file>', 'take only clients with a certificate from this authority');
  addPlacementFlags(command);

  defineAction<Flags>(command, {}, serve);
}
