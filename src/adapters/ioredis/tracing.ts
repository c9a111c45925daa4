import { channel, tracingChannel } from 'node:diagnostics_channel';
import { hiddenFromOpenTelemetry } from '../outside-any-request';
import type { Client, Command } from './internals';

// Tracers make a span of each command that ioredis is given. OpenTelemetry and dd-trace wrap Redis's `sendCommand`
// for that, and Sentry listens to ioredis's tracing channel. One call through keyshard can be many commands, so the
// call is shown to them, and the commands are hidden.

const ioredisChannel = tracingChannel('ioredis:command');
const datadogChannel = channel('apm:ioredis:command:start');

interface RedisPrototype {
  /** OpenTelemetry marks a method that it has wrapped. */
  readonly sendCommand: Client['sendCommand'] & { readonly __wrapped?: boolean };
}

/** The prototype of ioredis's Redis class, which is the one that tracers patch. */
function redisPrototypeOf(node: object): RedisPrototype {
  const parent = Object.getPrototypeOf(node) as object;
  return 'recoverFromFatalError' in parent ? redisPrototypeOf(parent) : (node as RedisPrototype);
}

/**
 * A fake Redis with the address of `node`. A command that it is given passes through the tracers' wrappers and is never
 * sent: the fake is for ever connecting, and drops what it would queue.
 */
function decoyFor(prototype: RedisPrototype, { options }: Client): Client {
  const { host, port, connectionName } = options;
  return Object.assign(Object.create(prototype) as Client, {
    status: 'connecting',
    options: { host, port, connectionName, enableOfflineQueue: true },
    condition: { select: 0 },
    offlineQueue: { length: 1, push: () => undefined },
    emit: () => undefined,
  });
}

/** One client's dealings with tracers. */
export class Tracing {
  private prototype: RedisPrototype | undefined;
  private readonly decoys = new WeakMap<Client, Client>();

  /** `nodeFor` gives the Redis that serves a slot, or any. A cluster has none until it has begun to connect. */
  constructor(private readonly nodeFor: (slot?: number | null) => Client | undefined) {}

  get isOn(): boolean {
    return ioredisChannel.hasSubscribers || datadogChannel.hasSubscribers || this.isUnderOpenTelemetry;
  }

  private get isUnderOpenTelemetry(): boolean {
    if (!this.prototype) {
      const node = this.nodeFor();
      this.prototype = node && redisPrototypeOf(node);
    }
    return this.prototype?.sendCommand.__wrapped === true;
  }

  /** Starts the span of a command without sending it. The span ends as the command is settled. */
  show(command: Command): void {
    const node = this.nodeFor(command.getSlot());
    if (!node) return;
    let decoy = this.decoys.get(node);
    if (!decoy) {
      decoy = decoyFor(redisPrototypeOf(node), node);
      this.decoys.set(node, decoy);
    }
    decoy.sendCommand(command);
    if (!ioredisChannel.hasSubscribers || !node._buildCommandContext) return;
    const traced = ioredisChannel.tracePromise(() => command.promise, node._buildCommandContext(command));
    // The command's own promise carries the error to its caller.
    traced.catch(() => undefined);
  }

  /**
   * Runs `send`, which gives `commands` to ioredis, so that they get no span. `isForCluster` says that a Cluster is
   * about to route each of them by itself.
   */
  hide(commands: readonly Command[], isForCluster: boolean, send: () => void): void {
    const promises = commands.map(({ promise }) => promise);
    if (datadogChannel.hasSubscribers) for (const command of commands) hidePromise(command, isForCluster);
    try {
      hiddenFromOpenTelemetry(send);
    } finally {
      commands.forEach((command, at) => {
        Object.defineProperty(command, 'promise', { value: promises[at], writable: true });
      });
    }
  }
}

/**
 * Hides a command's promise, since dd-trace makes no span for a command that has none. A Cluster needs the promise
 * while it routes the command, so for a Cluster it stays visible until that has wrapped `reject`.
 */
function hidePromise(command: Command, isForCluster: boolean): void {
  const { promise, reject } = command;
  Object.defineProperty(command, 'promise', {
    get: () => (isForCluster && command.reject === reject ? promise : undefined),
  });
}
