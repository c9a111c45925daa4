import type { Client, Command } from './internals';

/**
 * Starts the `commandTimeout` of a command that ioredis itself is not given. During a service's maintenance ioredis
 * relaxes the timeouts in its own queues, so the same is done here: at the start, and again when the time is up.
 */
export function startTimeout({ maintenanceManager }: Client, command: Command, ms: number): void {
  if (!maintenanceManager) {
    command.setTimeout(ms);
    return;
  }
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
