import assert from 'node:assert/strict';
import fc from 'fast-check';
import type { Redis } from 'ioredis';
import { abortMove, cleanupKey, ShardedSet, withSharding } from '../../src';
import { connectionOf } from '../../src/adapters/connection-of';
import { Scope } from '../../src/execute/scope';
import { COMMANDS, hasArity } from '../../src/commands/table';
import { StoredKey } from '../../src/layout/stored-key';
import { ProxyServer } from '../../src/proxy/proxy-server';
import { Servers } from '../../src/adapters/sockets/servers';
import { manifestOf, split } from '../support/data';
import { connectTo, type Deployment, startStandalone } from '../support/deployment';
import { newerBinary } from '../support/newer-servers';
import { NODE_REDIS, nodeRedisFor, RESP_TYPES } from '../support/node-redis';
import { check, SEED } from '../support/properties';
import type { Binary } from '../support/redis-binary';
import { HOST } from '../support/server';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import {
  addition,
  anyTransaction,
  ARGUMENTS,
  COLLECTIONS,
  commandLine,
  type CommandLine,
  KEY_WORDS,
  lineOf,
  RECENT,
  STRING_KEY,
  transaction,
  transactionOnOneField,
} from './arguments';
import { batchDriver, clientDriver, tableDriver, wrapperDriver, wrapperFor } from './drivers';
import { judge, linesThatReadAll, scanToTheEnd } from './judge';
import { TransactionJudge } from './transaction-judge';

const EXPECTED_OF_OPERATORS = [
  'MOVE_IN_PROGRESS',
  'MOVE_ABORTED',
  'MOVE_REFUSED',
  'KEY_NOT_FOUND',
  'WRONG_TYPE',
];
/** Fewer transactions that had to be accepted on a key known to be sharded or moving would prove little. */
const FEWEST_DUE_TRANSACTIONS = { standalone: 140, cluster: 40 };

/** Six drivers go to the table or a wrapper. The others are the drop-in clients and the proxy. */
const LAST_DRIVER = 10;
const dropIn = fc.integer({ min: 6, max: LAST_DRIVER });
const AS_TEXT = { [RESP_TYPES.NUMBER]: String, [RESP_TYPES.DOUBLE]: String, [RESP_TYPES.MAP]: Array };

const key = fc.constantFrom(...COLLECTIONS);
const newSplit = fc.record({
  start: fc.constant('split'),
  key,
  shards: fc.constantFrom(1, 2, 3, 5),
  isTogether: fc.boolean(),
});
/** Where the shards of a run go. The runs take these in turn. */
const PLACEMENTS = ['spread', 'together', 'spread', 'together', 'either'];
const steps = { steps: fc.integer({ min: 1, max: 30 }), who: fc.nat(20), pick: fc.nat(5) };
const action = fc.oneof(
  // Calls that are not awaited, while an operator takes steps.
  {
    weight: 12,
    arbitrary: fc.record({
      lines: fc.array(commandLine, { minLength: 1, maxLength: 7 }),
      client: fc.nat(LAST_DRIVER),
      batch: fc.constantFrom(undefined, 'pipeline'),
      ...steps,
    }),
  },
  {
    weight: 4,
    arbitrary: fc.record({
      lines: transaction,
      ifTogether: anyTransaction,
      client: dropIn,
      batch: fc.constant('multi'),
      ...steps,
    }),
  },
  {
    weight: 1,
    arbitrary: fc.record({
      lines: transactionOnOneField,
      client: dropIn,
      batch: fc.constant('multi'),
      ...steps,
    }),
  },
  { weight: 6, arbitrary: fc.record(steps) },
  { weight: 1, arbitrary: newSplit },
  {
    weight: 1,
    arbitrary: fc.record({ start: fc.constantFrom('abort', 'abort', 'cleanup'), who: fc.nat(20) }),
  },
);

function firstKeyOf([, ...args]: CommandLine) {
  return args.find((arg) => COLLECTIONS.includes(arg));
}

function stateOf({ phase, home, drains }: any) {
  if (phase !== 'rest') return drains ? 'draining' : 'moving';
  return home ? (home.together ? 'together' : 'spread') : 'plain';
}

/**
 * Random calls from clients with layouts of any age must give the replies of a real Redis, while rival splits,
 * aborts and cleanups advance one Redis command at a time.
 */
async function checkAgainstRedis(deployment: Deployment, runs: number, binary?: Binary) {
  const { redis } = deployment;
  // A pop's timeout is noticed only at a tick of the server's clock.
  const reference = await startStandalone(['hz 200'], binary);
  await deployment.configure('hz', 200);
  const oracle = reference.connect({ protocol: 2, stringNumbers: true });
  const isBefore72 = /^7\.0\./.test((await reference.servers[0]!.info('redis_version'))!);
  const operatorClient = deployment.connect();
  const clients = [{}, { replyMapping: 'resp3' }, {}, {}].map((options) =>
    deployment.connect({ stringNumbers: true, ...options, ...(isBefore72 && { replyMapping: undefined }) }),
  );
  const raws = [{ protocol: 2 }, {}].map((options) =>
    deployment.connect({ stringNumbers: true, ...options }),
  );
  const nodeRedis = (library: unknown, RESP: number) =>
    deployment.open(
      nodeRedisFor(deployment.site, library, { RESP, commandOptions: { typeMapping: AS_TEXT } }),
    );
  clients.push(await nodeRedis(NODE_REDIS.oldest, 3), await nodeRedis(NODE_REDIS.newest, 2));
  raws.push(await nodeRedis(NODE_REDIS.newest, 3), await nodeRedis(NODE_REDIS.oldest, 2));
  const servers = await Servers.behind(connectionOf(deployment.redis), {
    host: HOST,
    port: deployment.site.ports[0]!,
    tls: false,
  });
  const proxy = new ProxyServer(servers, new Scope({ keys: ['*'], moveWaitMs: 0 }), { host: HOST, port: 0 });
  const viaProxy = connectTo(
    { kind: 'standalone', ports: [(await proxy.listen()).port] },
    { stringNumbers: true },
  );
  const met = new Set<string>();
  const transactions = new TransactionJudge(deployment.connect({ stringNumbers: true }), oracle);
  let run = 0;
  let draws = 0;
  /** For an extra run: a few calls that would meet their key in a state in which their command has yet to meet one. */
  const rareLines = (states: Map<string | undefined, string>) => {
    const wanted = unmet().map((pair) => pair.split(' ') as [string, string]);
    const possible = wanted.filter(
      ([name, state]) => COMMANDS.has(name) && [...states.values()].includes(state),
    );
    const lines = possible.flatMap(([name, state]) => {
      const drawn = fc.sample(lineOf(name), { numRuns: 10, seed: SEED + draws++ });
      return drawn.filter((line) => states.get(firstKeyOf(line)) === state).slice(0, 1);
    });
    return lines.slice(0, 4);
  };

  const property = fc.asyncProperty(
    fc.constantFrom(1, 1, 3),
    fc.array(addition, { minLength: 20, maxLength: 20 }),
    fc.array(newSplit, { minLength: 4, maxLength: 6 }),
    fc.array(action, { minLength: 105, maxLength: 146 }),
    async (shards, additions, splits, actions) => {
      // A rename needs one slot. The test of big keys has operands in several.
      const placement = PLACEMENTS[run % PLACEMENTS.length]!;
      const together = placement !== 'spread';
      const prefix = `{${run++}}:`;
      const named = (word: string) => (KEY_WORDS.includes(word) ? prefix + word : word);
      const dropIns = raws.map((raw, at) =>
        withSharding(raw, { keys: ['*'], shards: at % 2 ? 1 : shards, together, moveWaitMs: 0 }),
      );
      dropIns.push(viaProxy);
      const drivers = [
        ...clients.map((client, at) =>
          (at < 2 ? tableDriver : wrapperDriver)(client, at % 2 ? 1 : shards, together),
        ),
        ...dropIns.map(clientDriver),
      ];
      const operators: { key: string; stepper: Stepper<unknown> }[] = [];
      await Promise.all([redis, oracle].map((client) => client.set(named(STRING_KEY), 'x')));

      const keys = [...COLLECTIONS, STRING_KEY, 'none'].map(named);

      const perform = async (client: number, given: CommandLine[], kind?: 'pipeline' | 'multi') => {
        const [driver, dropIn] = [drivers[client]!, dropIns[client - clients.length]];
        const lines = given
          .map((line) => line.map(named) as CommandLine)
          // A spoilt argument may name a key in another slot, which plain keys refuse.
          .filter(
            (line) =>
              !(
                dropIn &&
                redis.isCluster &&
                COMMANDS.get(line[0])!.keys &&
                /^(-1|1\.5|LIMIT)$/.test(line.at(-1)!)
              ),
          )
          .filter((line) => !(dropIn && dropIn !== viaProxy && redis.isCluster && line.length === 1))
          .filter(
            (line) => !(kind === 'multi' && redis.isCluster && !line.some((word) => word.startsWith(prefix))),
          )
          .filter(([name, ...args]) => !(isBefore72 && /^Z(REV)?RANK$/.test(name) && args.length > 2))
          // keyshard counts the arguments of a command before it knows that the server lacks it.
          .filter(
            ([name, ...args]) => !(isBefore72 && name in RECENT && !hasArity(COMMANDS.get(name)!, args)),
          )
          // node-redis 5 ignores the type mapping in a batch, and so rounds a huge integer, with or without keyshard.
          .filter(([name]) => !(dropIn === dropIns[3] && kind && name === 'HINCRBY'))
          // The oracle is no cluster, and so takes a pattern.
          .filter((line) => !(redis.isCluster && line.includes('GET')))
          // A command that the server lacks aborts a transaction, and so would hide the others.
          .filter(([name]) => !(isBefore72 && kind === 'multi' && name in RECENT));
        // A scan is several calls, so it goes after the others.
        const [scans, others] = [true, false].map((isScan) =>
          lines.filter(([name]) => name.endsWith('SCAN') === isScan),
        );
        for (const batch of [others!, scans!]) {
          const isBatch = dropIn && kind && batch === others && batch.length > 0;
          if (isBatch && kind === 'multi') {
            const fate = await transactions.run(batch, {
              client: dropIn,
              keys: keys.filter((key) => batch.flat().includes(key)),
              createsSharded: [0, 2].includes(dropIns.indexOf(dropIn)) && shards > 1,
              createsTogether: together,
              isViaProxy: dropIn === viaProxy,
            });
            met.add(`multi ${fate}`);
            continue;
          }
          const outcomes = await (isBatch
            ? batchDriver(dropIn, kind)(batch)
            : Promise.allSettled(batch.map((line) => scanToTheEnd(driver, line))));
          if (isBatch) met.add('pipeline applied');
          for (const [at, line] of batch.entries()) await judge(oracle, line, outcomes[at]!);
        }
      };
      const startOperator = ({ start, key, shards, isTogether, who }: any) => {
        const name = key ? named(key) : operators[who % operators.length]!.key;
        const work = {
          split: (client: Redis) =>
            split(client, name, shards, { together: placement === 'either' ? isTogether : together }),
          abort: abortMove,
          cleanup: cleanupKey,
        }[start as string]!;
        operators.push({
          key: name,
          stepper: new Stepper<unknown>(operatorClient, (client) => work(client, name)),
        });
      };
      const advance = async ({ steps, who, pick }: any) => {
        const running = operators.filter(({ stepper }) => !stepper.isDone);
        const operator = running[who % running.length];
        // Without their lease, rival runners work at the same time.
        if (operator) await redis.hdel(StoredKey.of(redis, operator.key).names.progress, 'runner');
        // A move in place takes so few commands that it has to be slowed down, or few calls would meet it.
        const isInPlace = operator && (await manifestOf(redis, operator.key)).drains;
        await operator?.stepper.stepWhileBusy(isInPlace ? steps % 3 : steps, pick);
      };
      /** Records which command is about to meet its first key in which state. */
      const noteWhereKeysAre = async (lines: CommandLine[]) => {
        const firstKeys = lines.map(firstKeyOf);
        const distinct = COLLECTIONS.filter((key) => firstKeys.includes(key));
        const manifests = await Promise.all(distinct.map((key) => manifestOf(redis, named(key))));
        for (const [at, [name]] of lines.entries()) {
          const manifest = manifests[distinct.indexOf(firstKeys[at]!)];
          if (!manifest) continue;
          met.add(manifest.drains ? `${manifest.phase} in place` : manifest.phase);
          met.add(`${name} ${stateOf(manifest)}`);
        }
      };
      /** An extra run aims at what is unmet. An abort takes several steps before it turns a move round, and is rarely in time. */
      const aim = async () => {
        const manifests = await Promise.all(COLLECTIONS.map((key) => manifestOf(redis, named(key))));
        const draining =
          COLLECTIONS[manifests.findIndex(({ phase, drains }) => drains && phase === 'copying')];
        if (draining && !met.has('reverting in place')) {
          startOperator({ start: 'abort', key: draining });
          const { stepper } = operators.at(-1)!;
          const hasTurned = async () => (await manifestOf(redis, named(draining))).phase !== 'copying';
          await stepper.stepUntil(async () => stepper.isDone || hasTurned());
        }
        return rareLines(new Map(COLLECTIONS.map((key, at) => [key, stateOf(manifests[at])])));
      };

      try {
        await perform(0, additions);
        for (const next of [...splits, ...actions] as any[]) {
          const given = (placement === 'together' && next.ifTogether) || next.lines;
          const lines = given && next.batch !== 'multi' && run > runs ? [...given, ...(await aim())] : given;
          await noteWhereKeysAre(lines ?? []);
          if (next.start) startOperator(next);
          else await Promise.all([lines && perform(next.client, lines, next.batch), advance(next)]);
        }
      } finally {
        for (const outcome of await Promise.allSettled(operators.map(({ stepper }) => stepper.finish())))
          if (outcome.status === 'rejected')
            assert.ok(EXPECTED_OF_OPERATORS.includes(outcome.reason.code), outcome.reason);
      }
      for (const name of COLLECTIONS) {
        const lines = await linesThatReadAll(oracle, named(name));
        for (const client of drivers.keys()) await perform(client, lines);
      }
    },
  );
  const due = [
    ...[...COMMANDS.keys()]
      .filter((name) => !(isBefore72 && name in RECENT))
      .flatMap((name) =>
        ['plain', 'spread', 'together', 'moving', 'draining'].map((place) => `${name} ${place}`),
      ),
    ...['copying', 'reverting', 'closing', 'copying in place', 'reverting in place'],
    ...['pipeline applied', 'multi applied', 'multi refused'],
  ];
  const unmet = (): string[] => due.filter((one) => !met.has(one));
  try {
    await check(property, runs, { endOnFailure: true });
    // Where a key is at each call depends on timing, so a rare pair may need more runs.
    for (let extra = 1; extra <= runs && unmet().length > 0; extra++)
      await check(property, 1, { endOnFailure: true, seed: SEED + extra });
  } finally {
    viaProxy.disconnect();
    await Promise.all([reference.stop(), proxy.close(), deployment.configure('hz', 10)]);
  }
  assert.deepEqual(unmet(), []);
  assert.ok(
    transactions.dueOnSharded >= FEWEST_DUE_TRANSACTIONS[redis.isCluster ? 'cluster' : 'standalone'],
    `Only ${transactions.dueOnSharded} transactions had to be accepted on a sharded key`,
  );
}

suite('the command table', (test) => {
  test('every command has random arguments, and a method in its wrapper', () => {
    assert.deepEqual(Object.keys(ARGUMENTS).sort(), [...COMMANDS.keys()].sort());
    const withoutMethod = [...COMMANDS.keys()].filter(
      (name) => !(wrapperFor(name) ?? ShardedSet).prototype[name.toLowerCase()],
    );
    assert.deepEqual(withoutMethod, ['TOUCH', 'TYPE']);
  });

  test.eachNewer(
    "it has all of the server's commands on these types, with their arity",
    async ({ redis }) => {
      for (const group of ['hash', 'set', 'sortedset', 'geo']) {
        for (const name of (await redis.call('ACL', 'CAT', group)) as string[]) {
          const [[, arity]]: any = await redis.call('COMMAND', 'INFO', name);
          assert.equal(COMMANDS.get(name.toUpperCase())?.arity, arity, name);
        }
      }
    },
  );

  test.both("it gives Redis's replies and errors through any move", (deployment) =>
    checkAgainstRedis(deployment, 25),
  );

  for (const server of ['Redis 8', 'Valkey 9'] as const) {
    test.extended.newer(server, "it gives Redis's replies and errors through any move", (deployment) =>
      checkAgainstRedis(deployment, 25, newerBinary(server)),
    );
  }
});
