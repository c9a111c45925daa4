import type { RedisClient } from '../redis/client';

interface RelaxedTimeout {
  readonly timeout: number;
  readonly createTimeoutError: () => Error;
}

/** From ioredis 6.1 on, a client hears of a service's maintenance, and meanwhile gives its commands more time. */
interface MaintainedClient {
  readonly maintenanceManager?: { commandTimeoutPolicy(): RelaxedTimeout | null } | null;
}

export interface TimedCall {
  readonly promise: Promise<unknown>;
  setTimeout(ms: number): void;
  extendTimeout?(ms: number, createTimeoutError: () => Error): void;
}

/**
 * Starts a command's `commandTimeout`. ioredis relaxes that during maintenance only for commands in its own queues,
 * which a call on a sharded key never enters, so it is done here: at the start, and again when the time is up.
 */
export function startTimeout(client: RedisClient, command: TimedCall, ms: number): void {
  const { maintenanceManager } = client as MaintainedClient;
  if (!maintenanceManager) return command.setTimeout(ms);
  const relax = (): void => {
    const relaxed = maintenanceManager.commandTimeoutPolicy();
    if (relaxed) command.extendTimeout?.(relaxed.timeout, relaxed.createTimeoutError);
  };
  // Timers of one length fire in the order in which they were set, so this one comes before the command's own.
  const lastChance = setTimeout(relax, ms);
  const cancel = (): void => clearTimeout(lastChance);
  command.promise.then(cancel, cancel);
  command.setTimeout(ms);
  relax();
}
