// Ranks stored items for one user, by the pipeline "rank" of the server at the address given.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"sort"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	pb "tensorops/v1"
)

func ids(values ...int64) *pb.Tensor {
	shape := &pb.TensorShape{Dim: []*pb.TensorShape_Dim{{Size: int64(len(values))}}}
	return &pb.Tensor{Dtype: pb.DataType_DT_INT64, TensorShape: shape, Int64Val: values}
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("Usage: rank HOST:PORT")
	}
	// Keep one connection for all calls. Beyond loopback, give it TLS credentials.
	connection, err := grpc.Dial(os.Args[1], grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	call, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	// Asks for FloatVal, in place of the packed bytes of TensorContent.
	call = metadata.AppendToOutgoingContext(call, "tensorops-encoding", "typed")
	items := []int64{101, 102, 103}
	reply, err := pb.NewPipelineServiceClient(connection).RunPipeline(call, &pb.RunPipelineRequest{
		Source: &pb.RunPipelineRequest_PipelineName{PipelineName: "rank"},
		Inputs: map[string]*pb.Tensor{"user": ids(1), "item": ids(items...)},
	})
	if err != nil {
		log.Fatal(err)
	}

	scores := map[int64]float32{}
	for row, score := range reply.Outputs["score"].FloatVal {
		scores[items[row]] = score
	}
	sort.Slice(items, func(a, b int) bool { return scores[items[a]] > scores[items[b]] })
	for _, item := range items {
		fmt.Printf("item %d: %.3f\n", item, scores[item])
	}
}
