import { X509Certificate } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createSecureContext, type TlsOptions } from 'node:tls';
import { type Command, InvalidArgumentError } from 'commander';
import { connectionOf } from '../../adapters/connection-of';
import { invalidArgument } from '../../arguments';
import { Scope } from '../../execute/scope';
import { messageOf } from '../../errors';
import { ProxyServer } from '../../proxy/proxy-server';
import { Servers } from '../../adapters/sockets/servers';
import { toBytes } from '../../redis/bytes';
import { describeAddress } from '../address';
import { defineAction } from '../context';
import { addPlacementFlags, parseCount, type PlacementFlags, repeated, togetherIn } from '../flags';

interface Flags extends PlacementFlags {
  keys: string[];
  shards?: number;
  cache?: boolean;
  assumeNoEviction?: boolean;
  host: string;
  port: number;
  tlsCert?: string;
  tlsKey?: string;
  tlsCa?: string;
}

function parsePort(text: string): number {
  if (/^\d{1,5}$/.test(text) && Number(text) < 65_536) return Number(text);
  throw new InvalidArgumentError('It must be a port number.');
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
    // These two are made only because they throw on a bad file, which is better now than at the first connection.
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
    .option('--tls-cert <file>', 'serve TLS with this certificate')
    .option('--tls-key <file>', "the certificate's private key")
    .option('--tls-ca <file>', 'take only clients with a certificate from this authority');
  addPlacementFlags(command);

  defineAction<Flags>(command, {}, async (context) => {
    const { keys, shards, cache, assumeNoEviction, host, port } = context.flags;
    const scope = new Scope(
      { keys, shards, together: togetherIn(context.flags), cache, assumeNoEviction },
      toBytes(context.flags.keyPrefix ?? ''),
    );
    const tls = tlsOptions(context.flags);
    const { address, signal } = context;
    if (address.db) {
      throw invalidArgument('Leave the database out of the URL: each client of the proxy selects its own.');
    }
    const servers = await Servers.behind(connectionOf(await context.connect()), {
      ...(address.endpoints[0] ?? { host: 'localhost', port: 0 }),
      path: address.path,
      family: address.family,
      tls: address.tls,
    });
    const proxy = new ProxyServer(servers, scope, { host, port, tls });
    const bound = await proxy.listen().catch((error: unknown) => {
      throw invalidArgument(`Cannot listen there: ${messageOf(error)}.`);
    });
    const endpoint = { host: bound.address, port: bound.port };
    if (!isLoopback(bound.address)) {
      context.display.onNotice(
        'Redis will see every client as coming from this machine, so its protected mode will not stop them. Give Redis a password.',
      );
    }
    context.result(endpoint, [
      `Listening on ${describeAddress({ endpoints: [endpoint] })}, in front of ${describeAddress(address)}.`,
    ]);
    if (!signal.aborted) await once(signal, 'abort');
    await proxy.close();
  });
}
