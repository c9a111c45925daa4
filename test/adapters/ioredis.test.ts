import assert from 'node:assert/strict';
import { Command } from 'ioredis';
import { ShardedHash, withSharding } from '../../src';
import { rejects } from '../support/data';
import { suite } from '../support/suite';

const KEYS = { keys: ['doc'] };

/** What the stand-in's pipelines and auto-pipelines would silently do without. */
const PRIVATE_MEMBERS: Record<string, (client: any) => void> = {
  _autoPipelines: (client) => delete client._autoPipelines,
  _queue: (client) => {
    const { pipeline } = client;
    client.pipeline = () => {
      const made = pipeline.call(client);
      delete made._queue;
      return made;
    };
  },
};

suite('the ioredis adapter', (test) => {
  test('a client of another library is refused, and pointed to the proxy', async () => {
    const client: any = { get: () => null };
    for (const use of [() => withSharding(client, KEYS), () => new ShardedHash(client, 'doc')]) {
      await rejects(use, 'INVALID_ARGUMENT', /must be an ioredis or node-redis client.*keyshard proxy/);
    }
  });

  for (const [member, remove] of Object.entries(PRIVATE_MEMBERS)) {
    test.both(`an ioredis with no ${member} is refused`, async (deployment) => {
      const client = deployment.connect();
      remove(client);
      await rejects(
        () => withSharding(client, KEYS),
        'UNSUPPORTED_CLIENT',
        new RegExp(`has no \\w+\\.${member}\\b`),
      );
    });
  }

  test.standalone(
    'an ioredis whose commands are not told their socket, as in version 4, is refused',
    async (deployment) => {
      const client = deployment.connect({ lazyConnect: true });
      const { toWritable } = Command.prototype as any;
      Command.prototype.toWritable = () => '';
      const refusal = rejects(() => withSharding(client, KEYS), 'UNSUPPORTED_CLIENT', /Use ioredis 5/);
      Command.prototype.toWritable = toWritable;
      await refusal;
    },
  );

  test.both('a reply transformer that throws rejects the call', async (deployment) => {
    const play = async (client: any) => {
      await client.del('doc').then(() => client.hset('doc', 'body', 'text'));
      const [[inPipeline]] = await client.pipeline().hstrlen('doc', 'body').exec();
      return [await client.hstrlen('doc', 'body').catch(String), String(inPipeline)];
    };
    Command.setReplyTransformer('hstrlen', () => assert.fail('not this'));
    try {
      const due = await play(deployment.redis);
      assert.match(due[0], /not this/);
      for (const shards of [1, 4])
        assert.deepEqual(await play(withSharding(deployment.connect(), { ...KEYS, shards })), due);
    } finally {
      Command.setReplyTransformer('hstrlen', (reply) => reply);
    }
  });

  test.both('autoPipelineQueueSize counts the calls that wait', async (deployment) => {
    const client = withSharding(deployment.connect({ enableAutoPipelining: true }), KEYS);
    await client.get('other');
    const calls = [client.get('other'), client.hget('doc', 'body')];
    assert.equal(client.autoPipelineQueueSize, 2);
    await Promise.all(calls);
    assert.equal(client.autoPipelineQueueSize, 0);
  });
});
