import { KeyshardError, messageOf } from '../errors';
import { KeyPattern } from '../layout/key-pattern';
import { BatchSizer } from '../pacing/batch-sizer';
import { type Checkpoint, Pacer, stopOn } from '../pacing/pacer';
import { type Bytes, toBytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { isReplyError, isTransient } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { escapeGlob, type KeyspaceOptions, KeyspaceWalk } from '../redis/keyspace';
import { primaries, type Primary, type PrimaryInfo, readInfo } from '../redis/nodes';

export interface WalkOptions {
  /** A SCAN pattern. Default: every key. */
  match?: string;
  /** Keys a second, on each node. By default as fast as the node's latency allows. */
  rate?: number;
  signal?: AbortSignal;
}

interface Walk {
  readonly keyspace: KeyspaceWalk;
  readonly pattern?: KeyPattern;
  readonly pacer: Pacer;
  readonly checkpoint: Checkpoint;
}

/** Pages of one node's key names, as fast as the pacer allows. */
async function* pacedNames(
  { keyspace, pattern, pacer, checkpoint }: Walk,
  node: Primary,
): AsyncGenerator<Bytes[]> {
  const pages = keyspace.pagesOf(node);
  const sizer = new BatchSizer(0, 'read');
  for (;;) {
    const page = await pacer.timed(
      sizer,
      () => pages.next(),
      () => 0,
      checkpoint,
    );
    if (page.done) return;
    await pacer.untilDue(page.value.length, checkpoint);
    yield pattern ? page.value.filter((name) => pattern.matches(name)) : page.value;
  }
}

/** The pattern for full key names, with the client's keyPrefix. Undefined if every key is wanted. */
function patternOf({ prefix }: Connection, match: string | undefined): KeyPattern | undefined {
  if (match === undefined && prefix === '') return undefined;
  return new KeyPattern((escapeGlob(prefix) + toBytes(match ?? '*')) as Bytes);
}

/** Gives `visit` the key names of each primary. The nodes are read side by side, each at a pace of its own. */
export async function walkNodes(
  connection: Connection,
  { match, rate, signal }: WalkOptions,
  keyspaceOptions: KeyspaceOptions,
  visit: (pages: AsyncIterable<Bytes[]>, node: Primary) => Promise<void>,
): Promise<void> {
  const pattern = patternOf(connection, match);
  const keyspace = new KeyspaceWalk(connection, { match: pattern?.coarse, ...keyspaceOptions });
  const failure = new AbortController();
  const stopSignals = signal ? [failure.signal, signal] : [failure.signal];
  const checkpoint = stopOn(AbortSignal.any(stopSignals), 'There is no report.');
  const visitOne = async (node: Primary): Promise<void> => {
    const pacer = new Pacer(connection, { rate, onlyReads: true });
    try {
      await orNoReport(visit(pacedNames({ keyspace, pattern, pacer, checkpoint }, node), node), node);
    } catch (error) {
      // The other nodes are stopped a moment later, so that this error is the first, and the one that is reported.
      setImmediate(() => failure.abort());
      throw error;
    }
  };
  const visitAll = async (): Promise<void> => {
    for await (const nodes of keyspace.rounds()) await fanOutOver(nodes, visitOne);
    await checkpoint(null);
  };
  return orNoReport(visitAll());
}

/**
 * Turns a Redis error in `work` into an error that says there is no report. A report that left the node out would
 * suggest that the node has no problems.
 */
export async function orNoReport<Result>(work: Promise<Result>, node?: Primary): Promise<Result> {
  try {
    return await work;
  } catch (error) {
    const isFromRedis = isTransient(error) || isReplyError(error);
    if (error instanceof KeyshardError || !isFromRedis) throw error;
    const code = isTransient(error) ? 'UNAVAILABLE' : 'REDIS_ERROR';
    throw new KeyshardError(
      code,
      `There is no report, because ${node?.address ?? 'a node'} could not be read: ${messageOf(error)}`,
      { cause: error },
    );
  }
}

/** The primaries, each with its INFO unless that is blocked. */
export async function readNodes(connection: Connection, section?: Keyword): Promise<PrimaryInfo[]> {
  const nodes = await orNoReport(primaries(connection));
  return fanOutOver(nodes, async (node) => ({
    ...node,
    info: await orNoReport(readInfo(connection, node, section), node),
  }));
}
