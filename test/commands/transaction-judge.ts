import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { manifestOf } from '../support/data';
import type { CommandLine } from './arguments';
import { batchDriver, tableDriver } from './drivers';
import { judge, linesThatReadAll } from './judge';
import { mustBeAccepted, type ShardedKeys, typeFor } from './transaction-rules';

interface State {
  type: string;
  isTogether: boolean;
}

interface Circumstances {
  client: Redis;
  /** The keys that the transaction names. */
  keys: string[];
  /** The client has the option `shards`. */
  createsSharded: boolean;
  createsTogether: boolean;
  isViaProxy: boolean;
}

/** Runs transactions while keys move, and holds each to the manual: applied as Redis would, or rightly refused. */
export class TransactionJudge {
  /** How many had to be accepted, and were, on a key that was sharded or moving both before and after. */
  dueOnSharded = 0;

  /** `inspector` is a client for this alone, so that its reads refresh no layout that a client under test has cached. */
  constructor(
    private readonly inspector: Redis,
    private readonly oracle: Redis,
  ) {}

  async run(lines: CommandLine[], circumstances: Circumstances) {
    const { client, keys, createsSharded, createsTogether, isViaProxy } = circumstances;
    const before = await this.shardedAmong(keys);
    const created = createsSharded ? await this.mayCreate(lines, createsTogether) : [];
    const [result] = await Promise.allSettled([batchDriver(client, 'multi')(lines)]);
    const after = await this.shardedAmong(keys);

    const sharded: ShardedKeys = new Map();
    const spread = new Set<string>();
    for (const [key, { type, isTogether }] of [...before, ...created, ...after]) {
      sharded.set(key, new Set(sharded.get(key)).add(type));
      if (!isTogether) spread.add(key);
    }
    const isDue = mustBeAccepted(lines, sharded, spread, this.inspector.isCluster);

    if (result.status === 'fulfilled') {
      for (const [at, line] of lines.entries()) await judge(this.oracle, line, result.value[at]!);
      if (isDue && [...before.keys()].some((key) => after.has(key))) this.dueOnSharded++;
      return 'applied';
    }

    const { name, code, message, stack } = result.reason;
    const context = `${JSON.stringify(lines)}, of which ${[...sharded.keys()].join()} may be sharded, gave ${stack}`;
    assert.equal(name, 'ReplyError', context);
    const isForArguments =
      this.inspector.isCluster && spread.size > 0 && (await this.errorsInArguments(lines)).includes(message);
    // A command with the wrong number of arguments aborts a transaction on any key.
    // node-redis then gives that command's error, and ioredis the EXEC's.
    if (!isForArguments && /^(EXECABORT|ERR wrong number of arguments)/.test(message)) {
      const isSame = (due: any) => [due, due.previousErrors[0]].some((error) => error.message === message);
      await assert.rejects(batchDriver(this.oracle, 'multi')(lines), isSame, context);
      await this.assertUnchanged(keys);
      return 'refused';
    }
    if (!isForArguments) {
      assert.ok(!isDue, `The manual allows this transaction. ${context}`);
      assert.match(message, /^ERR ".+" is sharded, and .+, so nothing was applied\./, context);
      // The wire carries an error's text alone.
      if (!isViaProxy) assert.equal(code, 'UNSUPPORTED', context);
    }
    await this.assertUnchanged(keys);
    return 'refused';
  }

  /** Those of `keys` that are sharded or moving, with their types and placements. */
  private async shardedAmong(keys: string[]) {
    const manifests = await Promise.all(keys.map((key) => manifestOf(this.inspector, key)));
    const states = new Map<string, State>();
    for (const [at, { phase, home, type, drains }] of manifests.entries()) {
      const isTogether = drains || (phase === 'rest' && (home?.together || !this.inspector.isCluster));
      if (phase !== 'rest' || home) states.set(keys[at]!, { type, isTogether });
    }
    return states;
  }

  /** The missing keys that the transaction may create, each with a type that it may give them. */
  private async mayCreate(lines: CommandLine[], together: boolean) {
    const isTogether = together || !this.inspector.isCluster;
    const created: [key: string, State][] = [];
    for (const line of lines) {
      const type = typeFor(line);
      if (type && Number(await this.oracle.exists(line[1]!)) === 0)
        created.push([line[1]!, { type, isTogether }]);
    }
    return created;
  }

  /**
   * What Redis says of those commands that fail on any key, such as ZADD with both NX and XX. On a cluster, a
   * transaction on a sharded key is refused whole with such an error. They are tried in an empty database.
   */
  private async errorsInArguments(lines: CommandLine[]) {
    const trial = this.oracle.pipeline().select(1);
    for (const [name, ...args] of lines) trial.call(name, args).flushdb();
    const results = await trial.select(0).exec();
    return results!.map(([error]) => error?.message);
  }

  /** The oracle has not seen the refused transaction, so the keys must still read as the oracle's do. */
  private async assertUnchanged(keys: string[]) {
    const read = tableDriver(this.inspector);
    const lines = (await Promise.all(keys.map((key) => linesThatReadAll(this.oracle, key)))).flat();
    const outcomes = await Promise.allSettled(lines.map(read));
    await Promise.all(lines.map((line, at) => judge(this.oracle, line, outcomes[at]!)));
  }
}
