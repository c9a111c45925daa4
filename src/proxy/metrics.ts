import { collectDefaultMetrics, Counter, Gauge, Registry } from 'prom-client';
import type { ProxyServer } from './proxy-server';
import type { RedisHealth } from './redis-health';

/** A metric's value. For a metric with a label, a value for each text of that label. */
type Reading = number | Iterable<[label: string, value: number]>;

interface Definition {
  readonly kind: 'counter' | 'gauge';
  readonly name: string;
  readonly help: string;
  readonly label?: string;
  read(): Reading;
}

function definitionsFor(proxy: ProxyServer, health: RedisHealth): Definition[] {
  const { tally, memory } = proxy;
  return [
    {
      kind: 'gauge',
      name: 'redis_up',
      help: 'Whether a primary can be reached.',
      label: 'node',
      read: () => health.primaries.map(({ address, isUp }) => [address, Number(isUp)]),
    },
    { kind: 'gauge', name: 'clients', help: 'Clients that are connected.', read: () => proxy.clientCount },
    { kind: 'counter', name: 'commands_total', help: 'Commands received.', read: () => tally.commands },
    {
      kind: 'counter',
      name: 'unsupported_total',
      help: 'Calls that were refused because they cannot work on a sharded key.',
      label: 'command',
      read: () => tally.unsupported,
    },
    {
      kind: 'gauge',
      name: 'reply_memory_bytes',
      help: 'Memory counted for replies that are being put together or have not been read.',
      read: () => memory.used,
    },
    {
      kind: 'gauge',
      name: 'reply_memory_limit_bytes',
      help: 'The limit on that memory.',
      read: () => memory.limit,
    },
    {
      kind: 'gauge',
      name: 'reads_waiting',
      help: 'Whole reads that wait for their turn.',
      read: () => memory.bigReads.waiting + memory.begunReads.waiting,
    },
    {
      kind: 'counter',
      name: 'replies_refused_total',
      help: 'Replies that were refused for want of memory.',
      label: 'code',
      read: () => tally.refusedReplies,
    },
    {
      kind: 'counter',
      name: 'clients_evicted_total',
      help: 'Clients that were closed because they held memory and read nothing.',
      read: () => tally.evictions,
    },
  ];
}

/** The proxy keeps the numbers itself, and each scrape copies them. */
function register(registry: Registry, definition: Definition): void {
  const { kind, name, help, label } = definition;
  const collect = (): void => {
    const reading = definition.read();
    metric.reset();
    if (typeof reading === 'number') metric.inc(reading);
    else for (const [text, value] of reading) metric.inc({ [label!]: text }, value);
  };
  const labelNames = label === undefined ? [] : [label];
  const options = { name: `keyshard_proxy_${name}`, help, labelNames, registers: [registry], collect };
  const metric = kind === 'counter' ? new Counter(options) : new Gauge(options);
}

/** The proxy's metrics, and the usual ones of a Node.js process. */
export function metricsOf(proxy: ProxyServer, health: RedisHealth): Registry {
  const registry = new Registry();
  for (const definition of definitionsFor(proxy, health)) register(registry, definition);
  collectDefaultMetrics({ register: registry });
  return registry;
}
