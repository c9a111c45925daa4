import assert from 'node:assert/strict';
import { createHash } from 'node:crypto';
import type { Redis } from 'ioredis';
import { keyStatus, withSharding } from '../../src';
import { digest, fillHash, halfSplit, SPREAD, split } from '../support/data';
import { withProxy } from '../support/keyshard-proxy';
import { suite } from '../support/suite';
import { atRest, fillBoard, fillSet, halfMoved, LAYOUTS, SHARDED, Twins } from './twins';

const fillCart = (raw: Redis, key: string) => fillHash(raw, key, 600);
const shaOf = (text: string) => createHash('sha1').update(text).digest('hex');
const settled = (call: Promise<unknown>) => call.catch((error) => `${error.name}: ${error.message}`);

const COMPARE_AND_SET = `if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
return 1`;

/** Each runs with a hash and a plain string as its KEYS. */
const ODD_SCRIPTS = [
  'return nil',
  'return { 1, 2.9, "three", { ok = "fine" }, false, true, { err = "nested" }, nil, 9 }',
  'return redis.status_reply("DONE")',
  'return redis.error_reply("RELOAD is only my word")',
  'error({ err = "RELOAD the layout has changed" })',
  'error({ err = "NOSCRIPT mine" })',
  'local n = 1\n\nerror("thrown on line 3")',
  'return keys',
  'call = 1',
  'return KEYS[1] .. nil',
  'return (',
  'if true then',
  'end return (function()',
  '-- only a comment',
  'return { #KEYS, #ARGV, ARGV[1], select("#", ...) }',
  'local a = 1\nlocal b = redis.call("HINCRBY", KEYS[1], "f1", 1)\nreturn b',
  'local a = 1\n\nreturn redis.call("SADD", KEYS[1], "x")',
  'local call = redis.call\n\ncall("HSET", KEYS[1], "f1")',
  'return redis.pcall("ZRANGE", KEYS[1], 0, -1)',
  'return { pcall(redis.call, "GET", KEYS[1]) }',
  'return redis.call("nosuchcommand")',
  'return redis.call()',
  'return redis.call("HGET", KEYS[1], {})',
  'return redis.call("HGET", KEYS[1], nil)',
  'redis.call("HSET", KEYS[1], 7, 0.1, 1e15, 2 ^ 60) return redis.call("HMGET", KEYS[1], "7", 1e15)',
  'redis.call("SET", KEYS[2], #redis.call("HKEYS", KEYS[1])) return redis.call("MGET", KEYS[1], KEYS[2])',
  'redis.call("SADD", KEYS[2] .. ":index", KEYS[1]) return redis.call("PUBLISH", KEYS[1], "x")',
  'redis.setresp(3) return { redis.call("HGET", KEYS[1], "none") == nil, redis.call("HMGET", KEYS[1], "f2", "none") }',
  'redis.setresp(3) return true',
  'return redis.sha1hex(cjson.encode({ redis.call("TYPE", KEYS[1]).ok }))',
  '#!lua\nlocal n = 1\nreturn redis.call("HINCRBY", KEYS[1], "f1", n)',
  '#!lua flags=no-writes\nreturn redis.call("HDEL", KEYS[1], "none")',
  '#!lua flags=no-writes\nreturn redis.call("HLEN", KEYS[1])',
  '#!lua flags=nonsense\nreturn 1',
];

suite("a user's script", (test) => {
  for (const [when, layout] of LAYOUTS) {
    test.both(`it gives Redis's replies and errors, ${when}`, async (deployment) => {
      const twins = new Twins(deployment);
      await twins.make('cart', layout, fillCart);
      for (const text of ODD_SCRIPTS) {
        await twins.agree((client, start) =>
          settled(client.eval(text, 2, `${start}cart`, '{t}other', 'arg')),
        );
      }
      await twins.agree((client, start) => client.hgetall(`${start}cart`));
    });
  }

  test.standalone('a refused command whose name it computes fails with UNSUPPORTED', async (deployment) => {
    const twins = new Twins(deployment);
    const [cart, ids] = [`${SHARDED}cart`, `${SHARDED}ids`];
    await twins.make('cart', atRest, fillCart);
    await twins.make('ids', atRest, (raw, key) => raw.sadd(key, 'cart'));
    const before = await digest(deployment);
    const isRefusal = (error: any) =>
      error.code === 'UNSUPPORTED' && error.message.startsWith(`ERR "${cart}" is sharded, and `);
    const sort = ['sort', ids, 'BY', `${SHARDED}*->f1`];
    for (const words of [
      ['dump', cart],
      ['rename', cart, 'elsewhere'],
      ['copy', cart, 'elsewhere', 'DB', '1'],
      ['select', '1'],
      sort,
    ]) {
      const call = ['return redis.call(unpack(cjson.decode(ARGV[1])))', 2, cart, ids, JSON.stringify(words)];
      await assert.rejects(twins.client.call('EVAL', ...call), isRefusal, String(words));
      const [[error]]: any = await twins.client.multi([['eval', ...call]]).exec();
      assert.ok(isRefusal(error), String(error));
    }
    assert.deepEqual(await digest(deployment), before);

    await twins.client.multi().spop(ids).sadd(ids, 'none').exec();
    const [, [error]]: any = await twins.client.multi([['sadd', ids, 'cart'], sort]).exec();
    assert.ok(isRefusal(error), String(error));
  });

  test.both('it runs by every way of sending it', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('cart', atRest, fillCart);
    const reading = 'return redis.call("HLEN", KEYS[1])';
    const writing = 'return redis.call("HSET", KEYS[1], "new", 1, "newer", 2)';
    await twins.agree(
      async (client: any, start) => {
        const key = `${start}cart`;
        client.defineCommand('compareAndSet', { numberOfKeys: 1, lua: COMPARE_AND_SET });
        return [
          await client.eval_ro(reading, 1, key),
          await client.evalsha(shaOf(reading), 1, key),
          await client.evalsha_ro(shaOf(reading).toUpperCase(), 1, key),
          await settled(client.eval_ro(writing, 1, key)),
          await settled(client.evalsha('0'.repeat(40), 1, key)),
          await settled(client.eval(reading, 'one', key)),
          await client.compareAndSet(key, 'f1', 'v1', 'a'),
          await client.compareAndSetBuffer(key, 'f1', 'v1', 'b'),
          await client
            .pipeline()
            .compareAndSet(key, 'f1', 'a', 'c')
            .hget(key, 'f1')
            .eval(writing, 1, key)
            .exec(),
          await client
            .multi()
            .hdel(key, 'new')
            .compareAndSet(key, 'f1', 'c', 'd')
            .eval(reading, 1, key)
            .hlen(key)
            .exec(),
          await client
            .multi()
            .eval('error("no")', 1, key)
            .evalsha('0'.repeat(40), 1, key)
            .hget(key, 'f1')
            .exec(),
        ];
      },
      (replies) => JSON.stringify(replies, (_, value) => (value instanceof Error ? value.message : value)),
    );
  });

  test.standalone(
    'a text that keyshard has not seen is asked for, also by SCRIPT EXISTS',
    async (deployment) => {
      const { redis } = deployment;
      await fillCart(redis, 'cart');
      await split(redis, 'cart', 4);
      const text = 'return redis.call("HLEN", KEYS[1])';
      await withProxy(deployment.url, ['--keys', 'cart'], async (proxy) => {
        const client = proxy.connect();
        const sha = (await redis.script('LOAD', text)) as string;
        await assert.rejects(client.evalsha(sha, 1, 'cart'), /^ReplyError: NOSCRIPT/);
        assert.deepEqual(await client.script('EXISTS', sha), [0]);
        await client.script('LOAD', text);
        assert.deepEqual(
          [await client.script('EXISTS', sha), await proxy.connect().evalsha(sha, 1, 'cart')],
          [[1], 600],
        );
        await client.script('FLUSH');
        await assert.rejects(client.evalsha(sha, 1, 'cart'), /^ReplyError: NOSCRIPT/);
      });
    },
  );

  test.both(
    'calls that are not awaited keep their order when Redis forgets the script',
    async (deployment) => {
      const twins = new Twins(deployment);
      await twins.make('cart', atRest, fillCart);
      const key = `${SHARDED}cart`;
      const step = (at: number) => twins.client.eval(COMPARE_AND_SET, 1, key, 'n', at, at + 1);
      await twins.client.hset(key, 'n', 0);
      await step(0);
      await deployment.onPrimaries((admin) => admin.script('FLUSH'));
      const replies = await Promise.all([
        step(1),
        step(2),
        twins.client.hincrby(key, 'n', 1),
        step(4),
        step(5),
      ]);
      assert.deepEqual(replies, [1, 1, 4, 1, 1]);
    },
  );

  for (const [when, layout] of LAYOUTS) {
    test.both(`it may delete, replace, rename, copy and scan its keys, ${when}`, async (deployment) => {
      const twins = new Twins(deployment);
      await twins.make('tags', layout, fillSet(600));
      await twins.make('board', layout, fillBoard(600));
      const run = (text: string, ...names: string[]) =>
        twins.agree((client, start) => client.eval(text, names.length, ...names.map((name) => start + name)));
      const scan = 'return redis.call("SSCAN", KEYS[1], ARGV[1], "COUNT", 40)';
      await twins.agree(async (client, start) => {
        const found = new Set();
        for (let cursor = '0', step = 0; step === 0 || cursor !== '0'; step++) {
          const page: any = await (step % 2
            ? client.sscan(`${start}tags`, cursor)
            : client.eval(scan, 1, `${start}tags`, cursor));
          cursor = page[0];
          for (const member of page[1]) found.add(member);
        }
        return found;
      });

      await run(
        'local from = KEYS[1] redis.call("RENAME", from, KEYS[2]) return redis.call("SCARD", KEYS[2])',
        'tags',
        'old',
      );
      assert.equal(await twins.raw.type(`${SHARDED}old`), 'string');
      await run(
        'redis.call("PEXPIREAT", KEYS[1], 5e12) return redis.call("COPY", KEYS[1], KEYS[2])',
        'board',
        'copy',
      );
      await run(
        'return { redis.call("PEXPIRETIME", KEYS[1]), redis.call("ZRANGE", KEYS[1], 0, -1, "WITHSCORES") }',
        'copy',
      );
      await run(
        'redis.call("DEL", KEYS[1]) redis.call("RPUSH", KEYS[1], 1) return redis.call("TTL", KEYS[1])',
        'board',
      );
      await run(
        'return { redis.call("SETNX", KEYS[1], 1), redis.call("SET", KEYS[1], 2), redis.call("GET", KEYS[1]) }',
        'old',
      );
      await twins.agree((client, start) =>
        Promise.all(['tags', 'old', 'board'].map((name) => client.type(start + name))),
      );
    });
  }

  test.both('what cannot be done is refused before the script starts', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('cart', atRest, fillCart);
    const key = `${SHARDED}cart`;
    await twins.client.hlen(key);
    const before = await digest(deployment);
    const start = 'redis.call("HSET", KEYS[1], "started", 1) ';
    for (const [rest, reason] of [
      ['return redis.call("DUMP", KEYS[1])', /cannot call DUMP/],
      ['local call, key = redis.call, KEYS[1] call("OBJECT", "ENCODING", key)', /cannot call OBJECT/],
      ['local function run(...) return redis.call(...) end run("MOVE", KEYS[1], 1)', /may call MOVE/],
      ['redis.call(ARGV[1], KEYS[1])', /cannot call DUMP/],
      ['redis.call("SELECT", 1)', /calls SELECT/],
      ['redis.call("COPY", KEYS[1], KEYS[2], "DB", 1)', /with DB/],
      ['redis.call("RENAME", KEYS[1], KEYS[2])', /"\{t\}other".*Add a pattern/],
      ['redis.call("RENAME", KEYS[1], KEYS[1] .. ":old")', /does not declare/],
      ['loadstring("redis.call(\'DEL\', KEYS[1])")()', /uses loadstring/],
    ] as const) {
      const args = [start + rest, 2, key, '{t}other', 'dump'] as const;
      const refusal = { code: 'UNSUPPORTED', message: reason };
      await assert.rejects(twins.client.eval(...args), refusal);
      await assert.rejects(
        twins.client
          .multi()
          .set('{t}other', 1)
          .eval(...args)
          .exec(),
        refusal,
      );
    }
    assert.deepEqual(await digest(deployment), before);

    // The same words do no harm as data, or on another key.
    const harmless =
      '-- redis.call("DUMP", KEYS[1])\nreturn { redis.call("HGET", KEYS[1], "dump"), redis.call("DUMP", KEYS[2]) }';
    assert.deepEqual(await twins.client.eval(harmless, 2, key, '{t}other', 'move'), [null, null]);
  });

  test.standalone("a command's name that is only data refuses nothing", async (deployment) => {
    await fillCart(deployment.redis, 'cart');
    await split(deployment.redis, 'cart', 4);
    const client = withSharding(deployment.connect(), { keys: ['cart'] });
    const helper = 'local function run(name, ...) return redis.call(name, ...) end';
    for (const script of [
      "pcall(redis.call, 'hset', KEYS[1], 'step', 'select') return 1",
      `${helper} if ARGV[1] == 'move' then run('hset', KEYS[1], 'step', 'restore') end return 1`,
    ]) {
      assert.equal(await client.eval(script, 1, 'cart', 'move'), 1);
    }
    assert.equal(await client.hget('cart', 'step'), 'restore');
    await assert.rejects(client.eval("pcall(redis.call, 'dump', KEYS[1])", 1, 'cart'), /cannot call DUMP/);
    await assert.rejects(
      client.eval(`${helper} run('dump', KEYS[1])`, 1, 'cart'),
      /may call DUMP, going by a string/,
    );
  });

  test.cluster('on spread shards the refusal names --together', async ({ redis }) => {
    await fillCart(redis, 'cart');
    await split(redis, 'cart', 4, SPREAD);
    const client = withSharding(redis, { keys: ['cart'] });
    const refusal = { code: 'UNSUPPORTED', message: /--shards 4 --together/ };
    await assert.rejects(client.eval('return 1', 1, 'cart'), refusal);
    await assert.rejects(client.multi().eval('return 1', 1, 'cart').exec(), refusal);
    await assert.rejects(client.watch('cart'), refusal);
  });

  test.standalone('it runs when memory is full exactly if Redis would run it', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('cart', halfMoved, fillCart);
    await twins.client.hlen(`${SHARDED}cart`);
    await deployment.configure('maxmemory', 1);
    for (const shebang of ['', '#!lua\n', '#!lua flags=allow-oom\n']) {
      for (const words of [
        '"HLEN", KEYS[1]',
        '"HDEL", KEYS[1], "f1", "f2"',
        '"HSET", KEYS[1], "f1", 1, "f2", 2',
      ]) {
        await twins.agree((client, start) =>
          settled(client.eval(`${shebang}return redis.call(${words})`, 1, `${start}cart`)),
        );
      }
    }
  });

  test.both('a compare-and-set loses no update through a split', async (deployment) => {
    const { redis } = deployment;
    await fillCart(redis, 'cart');
    await redis.hset('cart', 'n', 0);
    const runner = await halfSplit(deployment, 'cart', 8, { together: true });
    const add = async (client: Redis) => {
      for (let done = 0; done < 40;) {
        const old = Number(await client.hget('cart', 'n'));
        done += Number(await client.eval(COMPARE_AND_SET, 1, 'cart', 'n', old, old + 1));
      }
    };
    const clients = [1, 2, 3].map(() => withSharding(deployment.connect(), { keys: ['cart'] }));
    await Promise.all([...clients.map(add), runner.finish()]);
    assert.deepEqual(
      [await clients[0]!.hget('cart', 'n'), (await keyStatus(redis, 'cart')).shards],
      ['120', 8],
    );
  });
});
