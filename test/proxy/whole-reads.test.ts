import assert from 'node:assert/strict';
import { withSharding } from '../../src';
import { fields, fillHash, split } from '../support/data';
import { BareClient, withProxy } from '../support/keyshard-proxy';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const SMALL_MEMORY = ['--keys', 'big*', '--max-reply-memory', '20MB', '--metrics-port', 0];
const TOO_LARGE = /^-ERR keyshard TOO_LARGE: .*more than the 20.0 MB .*--max-reply-memory/;

suite('whole reads through the proxy', (test) => {
  test.standalone('a long reply has the bytes that Redis gives it', ({ url, redis, site }) =>
    withProxy(url, ['--keys', 'big*'], async (proxy) => {
      const names = Object.keys(fields(21_000));
      const scored = names.flatMap((name, at) => [(at * 7919) % 1000, name]);
      for (const start of ['big', 'plain']) {
        await redis.zadd(`${start}:z`, ...scored);
        await redis.sadd(`${start}:s`, names);
        await fillHash(redis, `${start}:h`, names.length);
      }
      for (const key of ['big:z', 'big:s', 'big:h']) await split(redis, key, 4);
      // A hash and a set have no order.
      const comparable = (line: string, frame: string) =>
        /^(HGETALL|SMEMBERS)/.test(line) ? frame.split('\r\n').sort().join() : frame;
      for (const protocol of [2, 3]) {
        const [client, direct] = [proxy.bare(), new BareClient(site.ports[0]!)];
        for (const each of [client, direct]) await each.ask(`HELLO ${protocol}`);
        for (const line of [
          'HGETALL @:h',
          'SMEMBERS @:s',
          'ZRANGE @:z 0 -1 REV WITHSCORES',
          'ZUNION 2 @:z @:s',
          'SORT @:s ALPHA DESC',
        ]) {
          const [ours] = await client.ask(line.replaceAll('@', 'big'));
          const [due] = await direct.ask(line.replaceAll('@', 'plain'));
          assert.ok(comparable(line, ours!) === comparable(line, due!), `${line} in RESP${protocol}`);
        }
      }
    }),
  );

  test.standalone('reads that wait to begin hold no memory, so all are served', ({ url, redis }) =>
    withProxy(url, SMALL_MEMORY, async (proxy) => {
      await fillHash(redis, 'big:h', 12_000, () => 'x'.repeat(100));
      await split(redis, 'big:h', 4);
      const replies = await Promise.all(Array.from({ length: 14 }, () => proxy.bare().ask('HGETALL big:h')));
      for (const [reply] of replies) assert.equal(reply!.slice(0, 8), '*24000\r\n');
      assert.equal(await proxy.metric('reply_memory_bytes'), 0);
    }),
  );

  test.standalone('what a transaction has popped is delivered, past the limit too', ({ url, redis }) =>
    withProxy(url, SMALL_MEMORY, async (proxy) => {
      await redis.sadd(
        'big:s',
        Array.from({ length: 1500 }, (_, at) => String(at).padEnd(10_000, 'x')),
      );
      await split(redis, 'big:s', 4);
      const [[, popped]]: any = await proxy.connect().multi().spop('big:s', 1400).exec();
      assert.equal(popped.length, 1400);
      assert.match((await proxy.bare().ask('SRANDMEMBER big:s -9223372036854770000'))[0]!, /out of range/);
    }),
  );

  test.cluster('a script that a client has sent once runs on every node, in a transaction too', ({ url }) =>
    withProxy(url, SMALL_MEMORY, async (proxy) => {
      const client: any = proxy.connect();
      client.defineCommand('bump', { numberOfKeys: 1, lua: "return redis.call('INCR', KEYS[1])" });
      await client.bump('a');
      assert.deepEqual(await client.multi().bump('b').exec(), [[null, 1]]);
      assert.deepEqual(await Promise.all(['a', 'b', 'c'].map((key) => client.bump(key))), [2, 2, 1]);
    }),
  );

  test.standalone('a read past the limit is refused, and costs nothing else', ({ url, redis }) =>
    withProxy(url, SMALL_MEMORY, async (proxy) => {
      const sharded = withSharding(redis, { keys: ['big*'], shards: 8 });
      const long = Array.from({ length: 3000 }, (_, at) => String(at).padEnd(10_000, 'x'));
      await fillHash(sharded, 'big:h', long.length, (at) => long[at]!);
      await sharded.sadd('big:s', long);
      await sharded.zadd('big:z', ...long.flatMap((member) => [1, member]));
      await sharded.sadd('big:one', long[0]!);
      await redis.set('text', 'x'.repeat(30_000_000));
      const lines = [
        'HGETALL big:h',
        `HMGET big:h ${Object.keys(fields(3000)).join(' ')}`,
        'SMEMBERS big:s',
        'SUNION big:s none',
        'SINTERCARD 2 big:s big:s',
        'SORT big:s ALPHA LIMIT 0 1',
        `SORT big:one ALPHA ${'GET # '.repeat(3000)}GET none:*`,
        'SRANDMEMBER big:s -5000',
        'ZRANGE big:z 0 -1',
      ];
      const client = proxy.bare();
      for (const line of lines)
        assert.match((await client.ask(line))[0]!.slice(0, 300), TOO_LARGE, line.slice(0, 30));

      const [, , , ofExec, next] = await client.ask('MULTI', 'GET n', 'GET text', 'EXEC', 'EXISTS text');
      assert.match(
        ofExec!.slice(0, 300),
        /^-ERR keyshard TOO_LARGE: Redis has run the command, but its reply was dropped/,
      );
      assert.equal(next, ':1\r\n');
      assert.equal(await proxy.metric('replies_refused_total{code="TOO_LARGE"}'), lines.length + 1);
      assert.equal(await proxy.metric('reply_memory_bytes'), 0);
    }),
  );

  test.both("a plain key's reply flows through, whatever its size", ({ url, redis }) =>
    withProxy(url, SMALL_MEMORY, async (proxy) => {
      const value = '-'.repeat(25_000_000);
      await redis.set('big:text', value);
      await redis.hset('big:plain', 'a', value);
      await redis.set('other', value);
      const client = proxy.bare();
      for (const line of ['GET big:text', 'HGET big:plain a', 'GET other']) {
        assert.ok((await client.ask(line))[0] === `$${value.length}\r\n${value}\r\n`, line);
      }
    }),
  );

  test.cluster('replies do not pile up without end behind one that blocks', ({ url, redis }) =>
    withProxy(url, SMALL_MEMORY, async (proxy) => {
      await redis.set('a', 'x'.repeat(3_000_000));
      const client = proxy.bare();
      client.write('BLPOP {b}list 0', ...Array(10).fill('GET a'), 'INCR {a}done');
      await until('all have been run', () => redis.get('{a}done'));
      await until('some are refused', () => proxy.metric('replies_refused_total{code="TOO_LARGE"}'));
      await redis.rpush('{b}list', 'job');
      const starts = (await client.read(12)).map((reply) => reply.slice(0, 4));
      assert.deepEqual([starts.slice(0, 7), starts.at(-1)], [['*2\r\n', ...Array(6).fill('$300')], ':1\r\n']);
      assert.ok(starts.includes('-ERR'));
    }),
  );

  test.cluster("a read does not wait for memory that its client's later replies hold", ({ url, redis }) =>
    withProxy(url, SMALL_MEMORY, async (proxy) => {
      const sharded = withSharding(redis, { keys: ['big*'], shards: 8 });
      await fillHash(sharded, 'big:h', 1800, () => 'x'.repeat(10_000));
      await fillHash(sharded, 'big:later', 500, () => 'x'.repeat(10_000));
      await redis.set('text', 'x'.repeat(3_000_000));
      const client = proxy.bare();
      for (const later of ['GET text', 'HVALS big:later']) {
        const sentAt = performance.now();
        const [first, second] = await client.ask('HVALS big:h', later);
        assert.ok(performance.now() - sentAt < 5000, `${later} held it up`);
        // Whichever is second to need the memory may be refused.
        const refusals = [first!, second!].filter((reply) => reply[0] === '-');
        assert.ok(refusals.length <= 1);
        for (const refusal of refusals) assert.match(refusal, TOO_LARGE);
      }
      assert.equal((await client.ask('HVALS big:h'))[0]!.slice(0, 7), '*1800\r\n');
      assert.equal(await proxy.metric('reply_memory_bytes'), 0);
    }),
  );

  test.standalone('reads that together pass the limit take turns', ({ url, redis }) =>
    withProxy(url, SMALL_MEMORY, async (proxy) => {
      await fillHash(withSharding(redis, { keys: ['big'], shards: 8 }), 'big', 3000, () => 'x'.repeat(2000));
      const read = () => proxy.bare().ask(...Array(5).fill('HVALS big'));
      const replies = (await Promise.all([read(), read(), read(), read()])).flat();
      assert.deepEqual(
        replies.map((reply) => reply.slice(0, 7)),
        Array(20).fill('*3000\r\n'),
      );
      assert.equal(await proxy.metric('reply_memory_bytes'), 0);
    }),
  );

  test.standalone(
    'a client that holds the memory and reads nothing is closed for one that needs it',
    ({ url, redis }) =>
      withProxy(url, ['--keys', 'big', '--max-reply-memory', '50MB', '--metrics-port', 0], async (proxy) => {
        await fillHash(withSharding(redis, { keys: ['big'], shards: 8 }), 'big', 4000, () =>
          'x'.repeat(10_000),
        );
        const stalled = proxy.bare();
        stalled.socket.pause();
        stalled.write('HVALS big');
        await until('it holds memory', async () => (await proxy.metric('reply_memory_bytes')) > 20_000_000);
        const reading = proxy.bare().ask('HVALS big');
        assert.deepEqual(await proxy.bare().ask('HLEN big'), [':4000\r\n']);
        assert.equal((await reading)[0]!.slice(0, 7), '*4000\r\n');
        assert.equal(await proxy.metric('clients_evicted_total'), 1);
        stalled.socket.destroy();
      }),
  );

  test.standalone('a message does not split a long reply', ({ url, redis }) =>
    withProxy(url, ['--keys', 'big'], async (proxy) => {
      await fillHash(withSharding(redis, { keys: ['big'], shards: 8 }), 'big', 2000, () =>
        'x'.repeat(10_000),
      );
      const client = proxy.bare();
      await client.ask('HELLO 3', 'SUBSCRIBE news');
      let isOver = false;
      const publish = async () => {
        while (!isOver) await redis.publish('news', 'hello');
      };
      const read = async () => {
        client.write('HVALS big');
        for (;;) {
          const [frame] = await client.read();
          if (frame![0] !== '>') return frame!;
        }
      };
      const [reply] = await Promise.all([read().finally(() => (isOver = true)), publish()]);
      assert.deepEqual([reply.slice(0, 7), reply.includes('hello')], ['*2000\r\n', false]);
    }),
  );
});
