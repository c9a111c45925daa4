import { sum } from '../../quantities';
import { type Bytes, toBytes } from '../../redis/bytes';
import { titleOf } from '../../redis/command-options';
import { CommandError } from '../../redis/failures';
import { rotated } from '../../redis/fan-out';
import type { Reply } from '../../redis/replies';
import type { CommandWords, Endpoint } from '../../redis/transport';
import type { Link, Receiver } from './link';
import { type Description, DESCRIPTIONS } from './one-node-cluster';
import { decode, encode, encodeError, encodeRequest, orError } from './resp';
import type { Framed } from './upstream';

// Commands without a key, in front of a cluster that is to look like one node.

/** One client's connections to a cluster. */
export interface ClusterLinks {
  readonly protocol: number;
  /** Where the client reaches the proxy. */
  readonly proxyAddress: Endpoint;
  /** In slot order. */
  readonly primaryLinks: Link[];
  /** Writes to the node that has the client's subscriptions and name. */
  writeHome(bytes: Buffer, receiver: Receiver): void;
}

type Run = (links: ClusterLinks, command: Framed) => Promise<Buffer>;

/** With several primaries, the last three digits of a SCAN cursor say which primary it is for. */
const NODES_IN_CURSOR = 1000n;
/** A node's own cursor has up to 20 digits, and those three follow. */
const CURSOR = /^\d{1,23}$/;
const PING = encodeRequest(['PING']);
const OK = Buffer.from('+OK\r\n');

async function ask(link: Link, bytes: Buffer): Promise<Buffer> {
  const reply = await link.ask(bytes);
  if (reply instanceof Error) throw reply;
  return reply;
}

function askAll({ primaryLinks }: ClusterLinks, { bytes }: Framed): Promise<Buffer[]> {
  return Promise.all(primaryLinks.map((link) => ask(link, bytes)));
}

const onEveryPrimary: Run = async (links, command) => (await askAll(links, command))[0]!;

/** Asks every primary, and makes one reply of theirs. */
function merged<Each extends Reply>(merge: (replies: Each[]) => Reply): Run {
  return async (links, command) => {
    const replies = (await askAll(links, command)).map(decode) as Each[];
    return encode(merge(replies), 'texts', links.protocol);
  };
}

async function askHome(links: ClusterLinks, bytes: Buffer): Promise<Buffer> {
  const frame = await new Promise<Buffer>((onReply, onLoss) => links.writeHome(bytes, { onReply, onLoss }));
  const reply = orError(frame);
  if (reply instanceof Error) throw reply;
  return reply;
}

/**
 * Answers with a description of the proxy as a cluster. The command first goes to a real node, which checks the
 * client's rights and the arguments.
 */
function described(describe: Description): Run {
  return async (links, { bytes }) => {
    await askHome(links, bytes);
    return describe(links.proxyAddress, links.protocol);
  };
}

/**
 * Answers OK to ASKING, READONLY and READWRITE, by which a cluster client steers its commands. They are not passed on:
 * the proxy follows redirects itself, and uses no replica.
 */
const ignored: Run = async (links) => {
  await askHome(links, PING);
  return OK;
};

/** Scans one primary after another. */
const scan: Run = async ({ primaryLinks, protocol }, { args: [given = '', ...options] }) => {
  // With one primary the cursor stays as it is, and so fits a client that reads it as a 64-bit number.
  const radix = primaryLinks.length === 1 ? 1n : NODES_IN_CURSOR;
  const cursor = CURSOR.test(String(given)) ? BigInt(String(given)) : undefined;
  const link = cursor === undefined ? undefined : primaryLinks[Number(cursor % radix)];
  if (cursor === undefined || !link) throw new CommandError('ERR invalid cursor');
  const node = cursor % radix;
  const onNode = String(cursor / radix) as Bytes;
  const page = await ask(link, encodeRequest(['SCAN', onNode, ...options.map(toBytes)]));
  const [nextOnNode, keys] = decode(page) as [Bytes, Bytes[]];
  const nextNode = (node + 1n) % BigInt(primaryLinks.length);
  const next = nextOnNode === '0' ? nextNode : BigInt(nextOnNode) * radix + node;
  return encode([toBytes(String(next)), keys], 'page', protocol);
};

/** A script exists only if every primary has it. */
function existsOnAll(lists: number[][]): number[] {
  return lists[0]!.map((_, at) => Math.min(...lists.map((list) => list[at]!)));
}

/**
 * The commands that the proxy answers for the whole cluster, by name or by name and subcommand. Any other command
 * without a key goes to one node.
 */
const OWN_WAYS = new Map<string, Run>([
  ...Array.from(DESCRIPTIONS, ([title, describe]): [string, Run] => [title, described(describe)]),
  ['ASKING', ignored],
  ['DBSIZE', merged<number>(sum)],
  ['FLUSHALL', onEveryPrimary],
  ['FLUSHDB', onEveryPrimary],
  ['FUNCTION DELETE', onEveryPrimary],
  ['FUNCTION FLUSH', onEveryPrimary],
  ['FUNCTION LOAD', onEveryPrimary],
  ['FUNCTION RESTORE', onEveryPrimary],
  ['KEYS', merged((lists: Bytes[][]) => lists.flat())],
  ['RANDOMKEY', merged((keys: (Bytes | null)[]) => rotated(keys).find((key) => key !== null) ?? null)],
  ['READONLY', ignored],
  ['READWRITE', ignored],
  ['SCAN', scan],
  ['SCRIPT EXISTS', merged(existsOnAll)],
  ['SCRIPT FLUSH', onEveryPrimary],
  ['SCRIPT LOAD', onEveryPrimary],
]);

/**
 * If the proxy answers a command for the whole cluster, because one node's answer would be wrong: its name, with the
 * subcommand where that decides. Otherwise undefined.
 */
export function ofWholeCluster({ name, args }: CommandWords): string | undefined {
  return [name, titleOf(name, args)].find((title) => OWN_WAYS.has(title));
}

export function runWithoutKey(links: ClusterLinks, command: Framed, receiver: Receiver): void {
  const run = OWN_WAYS.get(command.name) ?? OWN_WAYS.get(titleOf(command.name, command.args));
  if (!run) {
    links.writeHome(command.bytes, receiver);
    return;
  }
  run(links, command).then(
    (frame) => receiver.onReply(frame),
    (error: unknown) => receiver.onReply(encodeError(error)),
  );
}
