import type { RedisClient } from '../redis/client';
import { Connection } from '../redis/connection';
import { type IoredisCall, IoredisRequest, type IoredisWire } from './ioredis-wire';
import { keywordOf } from './request';
import type { Router } from './router';

/** The parts of ioredis's Pipeline that are used here. */
export interface IoredisPipeline {
  redis: RedisClient;
  isCluster: boolean;
  readonly _queue: (IoredisCall & { getSlot(): number | null })[];
  exec(...args: unknown[]): unknown;
}

function spansNodes({ _queue: commands }: IoredisPipeline, wire: IoredisWire): boolean {
  const used = commands
    .map((command) => command.getSlot())
    .filter((slot) => slot !== null && slot !== undefined);
  return new Set(used.map((slot) => wire.ownerOf(slot))).size > 1;
}

/**
 * A pipeline that names no key in scope stays ioredis's own. Any other hands its commands to the router, through a
 * stand-in for the client.
 */
export function pipelineRouting(
  wire: IoredisWire,
  router: Router<unknown>,
): (pipeline: IoredisPipeline) => IoredisPipeline {
  const { client } = wire;
  const connection = Connection.of(client);
  let batch: IoredisRequest[] = [];

  const sendCommand = (command: IoredisCall, stream?: unknown): Promise<unknown> => {
    const request = new IoredisRequest(wire, command);
    request.startClock();
    // A script that the server has forgotten comes again by itself.
    if (!stream) router.route(request);
    else if (batch.push(request) === 1) queueMicrotask(flush);
    return command.promise;
  };
  const flush = (): void => {
    if (batch.length === 0) return;
    const requests = batch;
    batch = [];
    connection.gather();
    router.routeAll(requests);
  };
  const collector = Object.create(client, { sendCommand: { value: sendCommand } }) as RedisClient;

  const staysAsItIs = (pipeline: IoredisPipeline): boolean => {
    const commands = pipeline._queue;
    if (
      !commands.every(
        ({ name, args }) => /^(multi|exec)$/.test(name) || router.letsPass({ name: keywordOf(name), args }),
      )
    ) {
      return false;
    }
    return commands.some(({ name }) => name === 'multi')
      ? !router.session.watches.isAny
      : !(client.isCluster && spansNodes(pipeline, wire));
  };

  return (pipeline) => {
    // eslint-disable-next-line @typescript-eslint/unbound-method -- it is applied to the pipeline
    const { exec } = pipeline;
    let isSent = false;
    pipeline.exec = (...args) => {
      // A cluster's own pipeline calls this again after a redirect.
      if (!isSent) {
        [pipeline.redis, pipeline.isCluster] = staysAsItIs(pipeline)
          ? [client, client.isCluster]
          : [collector, false];
      }
      const result = exec.apply(pipeline, args);
      isSent ||= result !== pipeline;
      flush();
      return result;
    };
    return pipeline;
  };
}
