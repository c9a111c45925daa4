import type { Words } from '../../redis/command-options';
import { keywordOf } from '../../redis/spelling';
import type { CommandWords, Interceptor } from '../../redis/transport';
import { AutoPipelines } from './auto-pipelines';
import type { Client, Command, Pipeline } from './internals';
import { IoredisRequest } from './ioredis-request';
import type { IoredisTransport } from './ioredis-transport';
import { ownerOf } from './nodes';

export function wordsOf({ name, args }: Command): CommandWords {
  return { name: keywordOf(name), args: args as Words };
}

/** Whether the commands belong to several nodes of a cluster. ioredis rejects such a pipeline. */
function spansNodes(client: Client, commands: readonly Command[]): boolean {
  const slots = commands.map((command) => command.getSlot()).filter((slot) => typeof slot === 'number');
  return new Set(slots.map((slot) => ownerOf(client, slot) ?? slot)).size > 1;
}

/** Hands the commands of a client's pipelines to an interceptor, unless it has no interest in any of them. */
export class PipelineInterception {
  /** Pipelines that ioredis has made of separate calls, under `enableAutoPipelining`. */
  readonly automatic = new AutoPipelines();

  constructor(
    private readonly transport: IoredisTransport,
    private readonly interceptor: Interceptor<unknown>,
  ) {}

  applyTo(pipeline: Pipeline): Pipeline {
    const { exec } = pipeline;
    const collected: IoredisRequest[] = [];
    const handOver = (): void => this.handOver(pipeline, collected.splice(0));
    let isSent = false;
    pipeline.exec = (...args) => {
      // A cluster's own pipeline calls `exec` again after a redirect.
      if (!isSent) this.chooseRoute(pipeline, collected, handOver);
      const result = exec.apply(pipeline, args);
      // Inside a pipeline, the `exec` that ends a transaction only adds an EXEC, and gives the pipeline back.
      isSent ||= result !== pipeline;
      handOver();
      return result;
    };
    return pipeline;
  }

  /** Points the pipeline at the client itself, or at a stand-in for it that collects the commands. */
  private chooseRoute(pipeline: Pipeline, collected: IoredisRequest[], handOver: () => void): void {
    const { transport, interceptor } = this;
    const { client } = transport;
    if (this.mayStayAsItIs(pipeline._queue)) {
      pipeline.redis = client;
      pipeline.isCluster = client.isCluster;
      const last = pipeline._queue.at(-1);
      if (last) interceptor.notePassed?.(wordsOf(last));
      return;
    }
    const sendCommand = (command: Command, stream?: unknown): Promise<unknown> => {
      const request = new IoredisRequest(transport, command);
      // ioredis resends a script that the server has forgotten by itself, outside the pipeline and so with no stream.
      if (!stream) interceptor.take(request);
      else collected.push(request);
      // ioredis may send the commands only after `exec` has returned.
      if (collected.length === 1) queueMicrotask(handOver);
      return command.promise;
    };
    pipeline.redis = Object.create(client, { sendCommand: { value: sendCommand } }) as Client;
    pipeline.isCluster = false;
  }

  private mayStayAsItIs(commands: readonly Command[]): boolean {
    const { client } = this.transport;
    const words = commands.map(wordsOf);
    if (!this.interceptor.letsAllPass(words)) return false;
    const hasTransaction = words.some(({ name }) => name === 'MULTI');
    return !client.isCluster || hasTransaction || !spansNodes(client, commands);
  }

  private handOver(pipeline: Pipeline, requests: IoredisRequest[]): void {
    if (requests.length === 0) return;
    this.transport.gather();
    const isAutomatic = this.automatic.includes(pipeline);
    if (isAutomatic) this.automatic.answerCallsSeparately(pipeline);
    this.interceptor.takeAll(requests, isAutomatic ? 'separate calls' : 'one pipeline');
  }
}
