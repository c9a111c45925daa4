// Makes some calls under one tracer, and prints for each the spans that the tracer exported. Nothing leaves loopback.
/* eslint-disable @typescript-eslint/no-require-imports -- a tracer has to be set up before a client is loaded */
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { Site } from '../support/deployment';

const [tracerName, siteJson, library] = process.argv.slice(2) as [string, string, string];
const site = JSON.parse(siteJson) as Site;

interface Tracer {
  /** Runs `work` in a request's span, and resolves to the others in that trace once all of them have ended. */
  spansOf(work: () => Promise<unknown>): Promise<string[]>;
}

const ioTurn = () => new Promise(setImmediate);

/** `inRequest` runs work in a span, and `take` gives the spans since it was last called. They end a moment after their calls. */
function tracerOf(inRequest: (work: () => Promise<void>) => Promise<void>, take: () => string[]): Tracer {
  return {
    async spansOf(work) {
      take();
      await inRequest(() =>
        work()
          .then(ioTurn, ioTurn)
          .then(() => undefined),
      );
      await ioTurn();
      return take();
    },
  };
}

const TRACERS: Record<string, () => Promise<Tracer> | Tracer> = {
  OpenTelemetry() {
    const { NodeTracerProvider } = require('@opentelemetry/sdk-trace-node');
    const { IORedisInstrumentation } = require('@opentelemetry/instrumentation-ioredis');
    const { RedisInstrumentation } = require('@opentelemetry/instrumentation-redis');
    const open = new Set<any>();
    const ended: string[] = [];
    const onEnd = (span: any) => {
      open.delete(span);
      if (span.name !== 'request') ended.push(span.attributes['db.query.text']);
    };
    const nothing = () => Promise.resolve();
    const processor = {
      onStart: (span: any) => open.add(span),
      onEnd,
      forceFlush: nothing,
      shutdown: nothing,
    };
    const provider = new NodeTracerProvider({ spanProcessors: [processor] });
    provider.register();
    new IORedisInstrumentation();
    new RedisInstrumentation();
    const inRequest = (work: any) =>
      provider.getTracer('test').startActiveSpan('request', (span: any) => work().finally(() => span.end()));
    return tracerOf(inRequest, () => {
      const neverEnded = [...open].map(({ name }) => `never ended: ${name}`);
      open.clear();
      return [...ended.splice(0), ...neverEnded];
    });
  },

  async 'dd-trace'() {
    const agent = createServer((request, response) => request.resume().on('end', () => response.end('{}')));
    await once(agent.listen(0, '127.0.0.1'), 'listening');
    const { port } = agent.address() as any;
    Object.assign(process.env, {
      DD_INSTRUMENTATION_TELEMETRY_ENABLED: 'false',
      DD_REMOTE_CONFIGURATION_ENABLED: 'false',
      DD_CRASHTRACKING_ENABLED: 'false',
      DD_TRACE_STARTUP_LOGS: 'false',
    });
    const tracer = require('dd-trace').init({
      url: `http://127.0.0.1:${port}`,
      dogstatsd: { hostname: '127.0.0.1', port },
    });
    const exported: string[] = [];
    // It exports a trace only when all its spans have ended.
    tracer._tracer._exporter.export = (spans: any[]) => {
      const ofRedis = spans.filter(({ name }) => name === 'redis.command');
      if (spans.some(({ name }) => name === 'request'))
        exported.push(...ofRedis.map(({ meta }) => meta['redis.raw_command']));
    };
    return tracerOf(
      (work) => tracer.trace('request', work),
      () => exported.splice(0),
    );
  },

  Sentry() {
    const Sentry = require('@sentry/node');
    const transport = () => ({ send: () => Promise.resolve({}), flush: () => Promise.resolve(true) });
    const client = Sentry.init({ dsn: 'http://key@127.0.0.1:1/1', tracesSampleRate: 1, transport });
    const open = new Set<any>();
    const ended: string[] = [];
    const describe = (span: any) => {
      const json = Sentry.spanToJSON(span);
      return (json.data ?? json.attributes)['db.query.text'] ?? json.description ?? json.name;
    };
    const isOfRequest = (span: any) => describe(Sentry.getRootSpan(span)) === 'request';
    client.on('spanStart', (span: any) => isOfRequest(span) && open.add(span));
    client.on('spanEnd', (span: any) => {
      if (open.delete(span) && describe(span) !== 'request') ended.push(describe(span));
    });
    return tracerOf(
      (work) => Sentry.startSpan({ name: 'request' }, work),
      () => [...ended.splice(0), ...[...open].map((span) => `never ended: ${describe(span)}`)],
    );
  },
};

type Calls = Record<string, (redis: any, key: string) => Promise<unknown>>;

const IOREDIS_CALLS: Calls = {
  hset: (redis, key) => redis.hset(key, 'field', 'SECRET'),
  hgetall: (redis, key) => redis.hgetall(key),
  expire: (redis, key) => redis.expire(key, 100),
  'a failing call': (redis, key) => redis.get(key),
  type: (redis, key) => redis.type(key),
  pipeline: (redis, key) => redis.pipeline().hset(key, 'a', 'SECRET').ttl(key).exec(),
  transaction: (redis, key) => redis.multi().hset(key, 'a', 'SECRET').expire(key, 100).exec(),
  eval: (redis, key) => redis.eval('return 1', 1, key),
  set: (redis, key) => redis.set(key, 'SECRET'),
  append: (redis, key) => redis.append(key, 'SECRET'),
  del: (redis, key) => redis.del(key),
};

const NODE_REDIS_CALLS: Calls = {
  ...IOREDIS_CALLS,
  hset: (redis, key) => redis.hSet(key, 'field', 'SECRET'),
  hgetall: (redis, key) => redis.hGetAll(key),
  pipeline: (redis, key) => redis.multi().hSet(key, 'a', 'SECRET').ttl(key).execAsPipeline(),
  transaction: (redis, key) => redis.multi().hSet(key, 'a', 'SECRET').expire(key, 100).exec(),
  eval: (redis, key) => redis.eval('return 1', { keys: [key] }),
};

/** Connecting has spans of its own, which are the client's. */
async function connect() {
  if (library === 'node-redis') {
    const { NODE_REDIS, nodeRedisFor } = require('../support/node-redis');
    return nodeRedisFor(site, NODE_REDIS.newest).connect();
  }
  const redis = require('../support/deployment').connectTo(site);
  await redis.ping();
  await Promise.all(redis.nodes?.().map((node: any) => node.ping()) ?? []);
  return redis;
}

async function main() {
  const tracer = await TRACERS[tracerName]!();
  const { BoundedList, ShardedHash, withSharding } = require('../../src');
  const calls = library === 'node-redis' ? NODE_REDIS_CALLS : IOREDIS_CALLS;
  const raw = await connect();
  const spans: Record<string, Record<string, string[]>> = {};
  for (const way of ['raw', 'plain', 'sharded']) {
    const redis = way === 'raw' ? raw : withSharding(await connect(), { keys: ['cart'] });
    if (way === 'sharded') await new ShardedHash(raw, 'cart', { shards: 4 }).hset('seed', 1);
    spans[way] = {};
    for (const [name, call] of Object.entries(calls))
      spans[way][name] = await tracer.spansOf(() => call(redis, 'cart'));
  }
  spans.wrappers = {
    hset: await tracer.spansOf(() => new ShardedHash(raw, 'wrapped', { shards: 4 }).hset('field', 'SECRET')),
    lpush: await tracer.spansOf(() => new BoundedList(raw, 'recent', { max: 5 }).lpush('SECRET')),
  };
  process.stdout.write(JSON.stringify(spans), () => process.exit());
}

void main();
