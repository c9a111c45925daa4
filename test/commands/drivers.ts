// The ways in, each behind one signature.
import { tracingChannel } from 'node:diagnostics_channel';
import type { Redis } from 'ioredis';
import { ShardedHash, ShardedSet, ShardedSortedSet } from '../../src';
import { connectionOf } from '../../src/adapters/connection-of';
import { isNodeRedis } from '../../src/adapters/node-redis/internals';
import type { Caller } from '../../src/commands/command';
import { execute } from '../../src/execute/execute';
import { prepare, typeOfCommand } from '../../src/commands/table';
import { type Bytes, toBytes, toText } from '../../src/redis/bytes';
import { sendTo } from '../support/node-redis';
import type { CommandLine } from './arguments';

export type Driver = (line: CommandLine) => Promise<any>;
/** It rejects if the batch was refused as a whole. */
export type BatchDriver = (lines: CommandLine[]) => Promise<PromiseSettledResult<any>[]>;

const WRAPPERS: Record<string, any> = { hash: ShardedHash, set: ShardedSet, zset: ShardedSortedSet };

/** Undefined for a command that takes a key of several types. */
export function wrapperFor(name: string) {
  return WRAPPERS[typeOfCommand(name as Uppercase<string>)?.name ?? ''];
}

function callerFor(redis: Redis, shards: number, together?: boolean): Caller {
  const creation = shards > 1 ? { shards, together, cache: false, assumeNoEviction: false } : undefined;
  return {
    connection: connectionOf(redis),
    limit: () => undefined,
    moveWaitMs: 0,
    creationFor: () => creation,
  };
}

export function tableDriver(redis: Redis, shards = 1, together?: boolean): Driver {
  const asText = (reply: any): any =>
    Array.isArray(reply) ? reply.map(asText) : typeof reply === 'string' ? toText(reply as Bytes) : reply;
  return ([name, ...args]) =>
    execute(callerFor(redis, shards, together), name as Uppercase<string>, args.map(toBytes)).then(asText);
}

/** The client needs `stringNumbers`. What a method's signature cannot say goes to the table. */
export function wrapperDriver(redis: Redis, shards = 1, together?: boolean): Driver {
  const viaTable = tableDriver(redis, shards, together);
  return async (line) => {
    const [name, ...args] = line;
    const Wrapper = wrapperFor(name);
    try {
      prepare(callerFor(redis, shards), name as Uppercase<string>, args.map(toBytes));
    } catch {
      return viaTable(line);
    }
    const listAt = args.indexOf('FIELDS');
    const lacksValues = name === 'HSETEX' && listAt + 2 + 2 * Number(args[listAt + 1]) > args.length;
    if (!Wrapper || lacksValues) return viaTable(line);
    const ownKey = /^(SINTERCARD|ZINTER|ZINTERCARD|ZUNION|ZDIFF|ZMPOP)$/.test(name)
      ? 1
      : name === 'BZMPOP'
        ? 2
        : 0;
    const reply = await new Wrapper(redis, args[ownKey], { shards, together })[name.toLowerCase()](
      ...args.toSpliced(ownKey, 1),
    );
    return name === 'HGETALL' ? Object.entries(reply).flat() : reply;
  };
}

function invoke(target: any, [name, ...args]: CommandLine) {
  return target[name.toLowerCase()](...args);
}

function flat(name: string, reply: any) {
  return name === 'HGETALL' ? Object.entries(reply).flat() : reply;
}

/** `redis` comes from withSharding. */
export function clientDriver(redis: Redis): Driver {
  if (isNodeRedis(redis)) return nodeRedisDriver(redis);
  return async (line) => flat(line[0], await invoke(redis, line));
}

export function batchDriver(redis: Redis, kind: 'pipeline' | 'multi'): BatchDriver {
  if (isNodeRedis(redis)) return kind === 'multi' ? nodeRedisTransactions(redis) : nodeRedisPipelines(redis);
  return async (lines) => {
    const batch = redis[kind]();
    for (const line of lines) invoke(batch, line);
    const results = await batch.exec();
    return results!.map(([reason, value], at) =>
      reason ? { status: 'rejected', reason } : { status: 'fulfilled', value: flat(lines[at]![0], value) },
    );
  };
}

/** RESP3 nests the pairs of these. */
const GIVES_PAIRS = /^(HRANDFIELD|Z(?!MPOP|SCAN))/;

/** For a node-redis client that gives numbers as strings and maps as lists. The judge knows errors by ioredis's name. */
function asInResp2([name]: CommandLine, reply: any): PromiseSettledResult<any> {
  if (reply instanceof Error) {
    if (reply.constructor.name === 'SimpleError') reply.name = 'ReplyError';
    return { status: 'rejected', reason: reply };
  }
  return {
    status: 'fulfilled',
    value: Array.isArray(reply) && GIVES_PAIRS.test(name) ? reply.flat() : reply,
  };
}

function valueOf(outcome: PromiseSettledResult<any>) {
  if (outcome.status === 'rejected') throw outcome.reason;
  return outcome.value;
}

/** A cluster client of version 6 splits these by slot, which lets later calls overtake them, with or without keyshard. */
const SPLIT_BY_SLOT = ['DEL', 'UNLINK', 'EXISTS', 'TOUCH'];

function nodeRedisDriver(redis: any): Driver {
  let lastSplit: Promise<unknown> = Promise.resolve();
  return async (line) => {
    const reply = lastSplit.then(() => sendTo(redis, line)).catch((error: unknown) => error);
    if (redis.masters && SPLIT_BY_SLOT.includes(line[0])) lastSplit = reply;
    return valueOf(asInResp2(line, await reply));
  };
}

function batchOf(redis: any, lines: CommandLine[]) {
  const batch = redis.multi();
  for (const line of lines) {
    if (redis.masters) batch.addCommand(line[1], false, line);
    else batch.addCommand(line);
  }
  return batch;
}

function nodeRedisTransactions(redis: any): BatchDriver {
  return async (lines) => {
    const resultsOfFailed = (error: any) => error.replies ?? valueOf(asInResp2(['EXEC'], error));
    const results = await batchOf(redis, lines).exec().catch(resultsOfFailed);
    return lines.map((line, at) => asInResp2(line, results[at]));
  };
}

/** A pipeline rejects with its first error. Only the tracing channel tells the outcome of each of its commands. */
function nodeRedisPipelines(redis: any): BatchDriver {
  const { asyncEnd, start } = tracingChannel('node-redis:command');
  return async (lines) => {
    const calls: any[] = [];
    const onStart = (call: any) => call.batchMode === 'PIPELINE' && calls.push(call);
    let onEnd = () => {};
    const allEnded = new Promise<void>((resolve) => {
      onEnd = () =>
        calls.filter((call) => 'result' in call || 'error' in call).length === lines.length && resolve();
    });
    start.subscribe(onStart);
    asyncEnd.subscribe(onEnd);
    await Promise.allSettled([batchOf(redis, lines).execAsPipeline(), allEnded]);
    start.unsubscribe(onStart);
    asyncEnd.unsubscribe(onEnd);
    return lines.map((line, at) => asInResp2(line, calls[at].error ?? calls[at].result));
  };
}
